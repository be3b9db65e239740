//! Hides words for BERT to predict. It is done as a sample is taken, so each epoch hides others.

use candle_zero_kernels::mix;
use candle_zero_models::Sample;

/// Sets masks apart from the dropout that the same key decides.
const MASKS: u64 = u64::MAX;

#[derive(Clone)]
pub(super) struct Masking {
    /// Of the words of a sample.
    pub share: f64,
    pub mask_token: u32,
    /// Never hidden.
    pub special_tokens: Vec<u32>,
    /// The number of ids that a random word is drawn from.
    pub vocabulary: u64,
}

impl Masking {
    /// Labels a share of the words, and at least one, as the original BERT does. Of those, 80% become the mask token,
    /// 10% a random token, and 10% stay. A sample that came with labels is left as it is.
    pub fn apply(&self, Sample { input_ids, labels, .. }: &mut Sample, key: u64) {
        if !labels.is_empty() {
            return;
        }
        let key = mix(key, MASKS);
        let words = input_ids.iter().enumerate().filter(|(_, id)| !self.special_tokens.contains(id));
        let mut draws: Vec<_> = words.map(|(place, _)| (mix(key, place as u64), place)).collect();
        draws.sort_unstable();
        draws.truncate(((draws.len() as f64 * self.share).round() as usize).max(1));
        *labels = vec![None; input_ids.len()];
        for (draw, place) in draws {
            labels[place] = Some(input_ids[place]);
            match mix(draw, 0) % 10 {
                0 => {}
                1 => input_ids[place] = (mix(draw, 1) % self.vocabulary) as u32,
                _ => input_ids[place] = self.mask_token,
            }
        }
    }
}
