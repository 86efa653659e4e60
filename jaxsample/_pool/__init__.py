"""The request pool: slots, streams and masks behind one object."""
