//! Pairs of sentences for BERT's pre-training: half as they were written, and half with another's second part.

use candle_zero_models::Sample;

use crate::order::shuffled;

pub(super) const FOLLOWS: u32 = 0;
const RANDOM: u32 = 1;
/// How many pairs trade second parts among themselves.
const POOL: usize = 8192;

/// Whether a line or a sentence ends at this byte.
pub(super) fn ends_at(text: &str, byte: usize) -> bool {
    text.split_at_checked(byte).is_some_and(|(before, after)| {
        let closed = before.strip_suffix(['"', '\'', ')', '”', '’', '»']).unwrap_or(before);
        after.trim_start_matches([' ', '\t']).starts_with(['\n', '\r'])
            || (closed.ends_with(['.', '!', '?']) && after.starts_with(char::is_whitespace))
            || before.ends_with(['。', '！', '？'])
    })
}

/// Divides `len` tokens into pairs, each as its start, middle and end. A part is whole sentences where they fit.
///
/// No part has more than `longest` tokens, so any first part fits with any second, and the length of a pair says
/// nothing about its class.
pub(super) fn pair_bounds(len: usize, ends: &[usize], longest: usize) -> Vec<[usize; 3]> {
    let between = |after: usize, last: usize| {
        &ends[ends.partition_point(|&end| end <= after)..ends.partition_point(|&end| end <= last)]
    };
    let (mut pairs, mut start) = (Vec::new(), 0);
    while len - start >= 2 {
        let half = start + (len - start).div_ceil(2).min(longest);
        let near_half = between(start, half).last().or(between(half, (start + longest).min(len - 1)).first());
        let middle = near_half.copied().unwrap_or(half);
        let end = match middle + longest {
            limit if limit >= len => len,
            limit => between(middle, limit).last().copied().unwrap_or(limit),
        };
        pairs.push([start, middle, end]);
        start = end;
    }
    pairs
}

/// Holds pairs back until there are enough to mix.
#[derive(Default)]
pub(super) struct Pairs {
    waiting: Vec<Sample>,
    pools: u64,
}

impl Pairs {
    /// Takes pairs as they were written, and returns any that are ready.
    pub fn add(&mut self, pairs: Vec<Sample>) -> Vec<Sample> {
        self.waiting.extend(pairs);
        if self.waiting.len() >= POOL { self.finish() } else { Vec::new() }
    }

    /// All that wait. A random half hand their second parts on in a ring, so every word is still read once.
    pub fn finish(&mut self) -> Vec<Sample> {
        let mut pairs = std::mem::take(&mut self.waiting);
        self.pools += 1;
        let ring: Vec<_> = (0..pairs.len() / 2).map(|place| shuffled(place, pairs.len(), self.pools)).collect();
        if ring.len() < 2 {
            return pairs;
        }
        let take_second = |&index: &usize| {
            let Sample { input_ids, token_types, .. } = &mut pairs[index];
            token_types.retain(|&kind| kind == 0);
            input_ids.split_off(token_types.len())
        };
        let mut seconds: Vec<_> = ring.iter().map(take_second).collect();
        seconds.rotate_left(1);
        for (index, second) in ring.into_iter().zip(seconds) {
            let pair = &mut pairs[index];
            pair.input_ids.extend(second);
            pair.token_types.resize(pair.input_ids.len(), 1);
            pair.class = Some(RANDOM);
        }
        pairs
    }
}
