//! Mistakes with the library that would otherwise train on in silence.
