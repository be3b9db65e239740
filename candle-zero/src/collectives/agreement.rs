//! Lets ranks that work on files by themselves come to one outcome.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use candle_core::{Error, Result};

use super::Group;

/// Every rank's `own` values, in rank order.
pub(crate) fn gather(group: &Group, own: &[f64]) -> Result<Vec<Vec<f64>>> {
    let mut lengths = vec![0.0; group.size()];
    lengths[group.rank()] = own.len() as f64;
    let lengths: Vec<usize> = group.sum(&lengths)?.into_iter().map(|len| len as usize).collect();
    let mut all = vec![0.0; lengths.iter().sum()];
    all[lengths[..group.rank()].iter().sum()..][..own.len()].copy_from_slice(own);
    let mut all = group.sum(&all)?.into_iter();
    Ok(lengths.into_iter().map(|len| all.by_ref().take(len).collect()).collect())
}

impl Group {
    /// All ranks' texts, one after another. Every rank must call it.
    #[doc(hidden)]
    pub fn joined_text(&self, own: &str) -> Result<String> {
        let bytes = gather(self, &own.bytes().map(f64::from).collect::<Vec<_>>())?.concat();
        Ok(String::from_utf8_lossy(&bytes.into_iter().map(|byte| byte as u8).collect::<Vec<_>>()).into_owned())
    }

    /// `own` if it is well on every rank, and otherwise on every rank the first one's error. Every rank must call it.
    #[doc(hidden)]
    pub fn share_outcome<T>(&self, own: Result<T>) -> Result<T> {
        if self.size() == 1 {
            return own;
        }
        let first = self.size() - self.max(own.as_ref().map_or(self.size() - self.rank(), |_| 0) as f64)? as usize;
        if first == self.size() {
            return own;
        }
        let message = own.err().filter(|_| self.rank() == first).map(|error| error.to_string()).unwrap_or_default();
        Err(Error::Msg(self.joined_text(&message)?))
    }

    /// Runs `work` on rank 0, and gives its result there and its error everywhere. Every rank must call it. It may take
    /// longer than a rank waits for one collective.
    #[doc(hidden)]
    pub fn on_first_rank<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<Option<T>> {
        const PULSE: Duration = Duration::from_millis(250);
        if self.size() == 1 {
            return work().map(Some);
        }
        if self.rank() > 0 {
            while self.max(0.0)? > 0.0 {}
            return self.share_outcome(Ok(None));
        }
        let outcome = std::thread::scope(|scope| {
            let (sender, receiver) = mpsc::channel();
            std::thread::Builder::new().spawn_scoped(scope, move || drop(sender.send(work())))?;
            loop {
                let received = receiver.recv_timeout(PULSE);
                if self.max(f64::from(matches!(received, Err(RecvTimeoutError::Timeout))))? == 0.0 {
                    return Result::Ok(received.map_err(Error::wrap).and_then(|outcome| outcome));
                }
            }
        })?;
        self.share_outcome(outcome.map(Some))
    }
}
