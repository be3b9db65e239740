//! The Hub client, against a mock on this machine.
