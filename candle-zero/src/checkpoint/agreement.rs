//! Lets ranks that work on files by themselves come to one outcome.

use candle_core::{Error, Result};

use crate::Group;

/// Every rank's `own` values, in rank order.
pub(super) fn gather(group: &Group, own: &[f64]) -> Result<Vec<Vec<f64>>> {
    let mut lengths = vec![0.0; group.size()];
    lengths[group.rank()] = own.len() as f64;
    let lengths: Vec<usize> = group.sum(&lengths)?.into_iter().map(|len| len as usize).collect();
    let mut all = vec![0.0; lengths.iter().sum()];
    all[lengths[..group.rank()].iter().sum()..][..own.len()].copy_from_slice(own);
    let mut all = group.sum(&all)?.into_iter();
    Ok(lengths.into_iter().map(|len| all.by_ref().take(len).collect()).collect())
}

/// `own` if it is well on every rank, and otherwise on every rank the first one's error.
pub(super) fn agree<T>(group: &Group, own: Result<T>) -> Result<T> {
    if group.size() == 1 {
        return own;
    }
    let first = group.size() - group.max(own.as_ref().map_or(group.size() - group.rank(), |_| 0) as f64)? as usize;
    if first == group.size() {
        return own;
    }
    let message = own.err().filter(|_| group.rank() == first).map(|error| error.to_string()).unwrap_or_default();
    let bytes = gather(group, &message.bytes().map(f64::from).collect::<Vec<_>>())?.concat();
    Err(Error::Msg(String::from_utf8_lossy(&bytes.into_iter().map(|byte| byte as u8).collect::<Vec<_>>()).into_owned()))
}
