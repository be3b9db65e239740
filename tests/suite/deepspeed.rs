//! DeepSpeed configuration files.
