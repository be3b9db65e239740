//! End-to-end tests: the command, and the libraries as users call them. One binary, to keep the build short.

mod reference;
mod stock;
mod support;
