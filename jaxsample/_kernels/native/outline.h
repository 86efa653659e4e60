// Finds the parts of a call by their names in Python, so that the two sides need agree on no order.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "call.h"
#include "xla/ffi/api/ffi.h"

namespace jaxsample {

namespace ffi = xla::ffi;

// One line of `_outline` in __init__.py. The lines of a node's parts follow its own.
struct Line {
  std::string_view name;
  int32_t value = 0;  // An array's place among the inputs or the outputs, a static integer, or a cut's form.
  int32_t num_inside = 0;
};

// From the names, end to end, and three numbers for each: its length, and the other two fields.
inline std::vector<Line> ReadOutline(std::string_view names, ffi::Span<const int32_t> numbers) {
  std::vector<Line> lines(numbers.size() / 3);
  for (size_t i = 0; i < lines.size(); ++i) {
    lines[i] = {names.substr(0, numbers[3 * i]), numbers[3 * i + 1], numbers[3 * i + 2]};
    names.remove_prefix(lines[i].name.size());
    if (static_cast<size_t>(lines[i].num_inside) >= lines.size() - i) {
      throw std::invalid_argument("the call's outline is broken");
    }
  }
  if (lines.empty()) throw std::invalid_argument("the call has no outline");
  return lines;
}

// A dataclass, a tuple, an integer or an array of the call. It is false if Python has None there.
class Node {
 public:
  explicit Node(const Line* line) : line_(line) {}

  explicit operator bool() const { return line_ != nullptr; }
  int32_t value() const { return line_ == nullptr ? 0 : line_->value; }

  void Require(bool condition) const {
    if (!condition) throw std::invalid_argument(Name() + " has the wrong type or shape");
  }

  template <typename Visit>
  void ForEachPart(Visit visit) const {
    for (int32_t i = 1; line_ != nullptr && i <= line_->num_inside; i += line_[i].num_inside + 1) {
      visit(Node(line_ + i));
    }
  }

  // A field that may be None.
  Node Maybe(std::string_view name) const {
    for (int32_t i = 1; line_ != nullptr && i <= line_->num_inside; i += line_[i].num_inside + 1) {
      if (line_[i].name == name) return Node(line_ + i);
    }
    return Node(nullptr);
  }

  Node operator[](std::string_view name) const {
    if (const Node found = Maybe(name)) return found;
    throw std::invalid_argument(Name() + " lacks " + std::string(name));
  }

 private:
  std::string Name() const { return std::string(line_ == nullptr ? "None" : line_->name); }

  const Line* line_;
};

// Reads the arrays that nodes stand for. An array of `const` is an input, and any other an output. Every
// shape is checked, so no later index can leave its array. An array that is None stays null.
class Arrays {
 public:
  Arrays(ffi::RemainingArgs inputs, ffi::RemainingRets outputs) : inputs_(inputs), outputs_(outputs) {}

  // The logits are read first, and give the number of rows.
  void ReadValues(Node node, Call& call) {
    const ffi::AnyBuffer buffer = Buffer(node, /*is_input=*/true);
    const ffi::DataType type = buffer.element_type();
    node.Require(buffer.dimensions().size() == 2 &&
                 (type == ffi::F32 || type == ffi::BF16 || type == ffi::F16));
    call.logits.dtype = type == ffi::BF16 ? Dtype::kBfloat16 : Dtype::kFloat32;
    if (type == ffi::F16) call.logits.dtype = Dtype::kFloat16;
    call.logits.values = buffer.untyped_data();
    call.rows = rows_ = buffer.dimensions()[0];
    call.logits.width = buffer.dimensions()[1];
  }

  // A matrix with any number of rows.
  template <typename T>
  void ReadTable(Node node, Matrix<T>& matrix) const {
    if (!node) return;
    const ffi::AnyBuffer buffer = Buffer(node, std::is_const_v<T>);
    const auto shape = buffer.dimensions();
    node.Require(buffer.element_type() == TypeOf(matrix.data) && (shape.size() == 1 || shape.size() == 2));
    matrix = {static_cast<T*>(buffer.untyped_data()), shape[0], shape.size() == 2 ? shape[1] : 1};
  }

  template <typename T>
  void Read(Node node, Matrix<T>& matrix, int64_t min_columns = 0) const {
    ReadTable(node, matrix);
    node.Require(!node || (matrix.rows == rows_ && matrix.columns >= min_columns));
  }

  // An array of one value a row.
  template <typename T>
  void Read(Node node, T*& array) const {
    Matrix<T> matrix;
    Read(node, matrix, 1);
    array = matrix.data;
  }

 private:
  static ffi::DataType TypeOf(const bool* /*array*/) { return ffi::PRED; }
  static ffi::DataType TypeOf(const int32_t* /*array*/) { return ffi::S32; }
  static ffi::DataType TypeOf(const uint32_t* /*array*/) { return ffi::U32; }
  static ffi::DataType TypeOf(const float* /*array*/) { return ffi::F32; }

  ffi::AnyBuffer Buffer(Node node, bool is_input) const {
    if (is_input) {
      auto buffer = inputs_.get<ffi::AnyBuffer>(node.value());
      node.Require(buffer.has_value());
      return *buffer;
    }
    auto buffer = outputs_.get<ffi::AnyBuffer>(node.value());
    node.Require(buffer.has_value());
    return **buffer;
  }

  ffi::RemainingArgs inputs_;
  ffi::RemainingRets outputs_;
  int64_t rows_ = 0;
};

}  // namespace jaxsample
