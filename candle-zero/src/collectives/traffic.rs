//! Counts what a rank sends in all of its groups, and can stand in for a slow link.

use std::time::{Duration, Instant};

use super::call::{Call, Operation, digest};

#[derive(Default)]
pub(super) struct Traffic {
    /// Wraps around to 0 when added over all ranks, if those of each group have issued the same collectives and agreed
    /// on the size of every part of an all-to-all.
    pub balance: u32,
    pub bytes_sent: u64,
    /// Bytes a second, and when the link will have sent all that it has been given.
    pub slow_link: Option<(f64, Instant)>,
}

impl Traffic {
    /// Notes a collective of `rank` among `ranks`, on so many elements of a size, and returns when a slow link would finish it.
    pub fn add(
        &mut self,
        call: &Call,
        operation: &Operation,
        (elements, size): (usize, usize),
        (rank, ranks): (usize, usize),
    ) -> Option<Instant> {
        // The first rank takes away what the others add.
        self.book(digest((call.group, call.history)), if rank == 0 { 1 - ranks as i64 } else { 1 });
        if let Operation::AllToAll { send, receive } = operation {
            for peer in 0..ranks {
                self.book(digest((call.history, rank, peer, send[peer].len())), 1);
                self.book(digest((call.history, peer, rank, receive[peer].len())), -1);
            }
        }
        let sent = operation.elements_sent(elements, rank, ranks) * size;
        self.bytes_sent += sent as u64;
        let (rate, free_at) = self.slow_link.as_mut()?;
        *free_at = Instant::now().max(*free_at) + Duration::from_secs_f64(sent as f64 / *rate);
        Some(*free_at)
    }

    fn book(&mut self, digest: u64, times: i64) {
        self.balance = self.balance.wrapping_add((digest as u32).wrapping_mul(times as u32));
    }
}
