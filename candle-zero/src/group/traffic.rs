//! Counts what a rank sends, and can stand in for a slow link.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use super::Operation;

#[derive(Default)]
pub(super) struct Traffic {
    /// A digest of the collectives issued so far, for transports that do not compare them themselves.
    pub history: u64,
    pub bytes_sent: u64,
    /// Bytes a second, and when the link will have sent all that it has been given.
    pub slow_link: Option<(f64, Instant)>,
}

impl Traffic {
    /// Notes a collective whose input has `bytes` bytes, and returns when a slow link would finish it.
    pub fn add(&mut self, operation: Operation, subject: &str, bytes: usize, ranks: usize) -> Option<Instant> {
        let mut digest = DefaultHasher::new();
        (self.history, operation, subject).hash(&mut digest);
        self.history = digest.finish();

        // What a ring sends from each rank, which no other algorithm undercuts.
        let sent = match operation {
            Operation::AllGather => bytes * (ranks - 1),
            Operation::ReduceScatter => bytes * (ranks - 1) / ranks,
            Operation::AllReduce => 2 * bytes * (ranks - 1) / ranks,
        };
        self.bytes_sent += sent as u64;
        let (rate, free_at) = self.slow_link.as_mut()?;
        *free_at = Instant::now().max(*free_at) + Duration::from_secs_f64(sent as f64 / *rate);
        Some(*free_at)
    }
}
