//! TensorBoard's events and the report.
