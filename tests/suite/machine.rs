//! What the command finds out about the machine that it runs on.
