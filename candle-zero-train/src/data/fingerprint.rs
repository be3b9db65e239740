//! The digest by which a checkpoint knows its dataset.
//!
//! Checkpoints store it, so the same samples must give the same value in every release. A new field of [`Sample`] may
//! enter it only where that field is set.

use candle_zero_models::Sample;

/// BLAKE3 of each sample's input ids, labels, token types and class. Each of the four is its length and then its values,
/// as little-endian u32s. A label that is left out is `u32::MAX`. A value's bits stand in for a class.
#[derive(Default)]
pub(super) struct Fingerprint(blake3::Hasher);

impl Fingerprint {
    pub fn add(&mut self, sample: &Sample) {
        let labels: Vec<u32> = sample.labels.iter().map(|label| label.unwrap_or(u32::MAX)).collect();
        let mut words = Vec::new();
        for list in [
            &sample.input_ids[..],
            &labels,
            &sample.token_types,
            sample.class.or(sample.value.map(f32::to_bits)).as_slice(),
        ] {
            words.push((list.len() as u32).to_le_bytes());
            words.extend(list.iter().map(|word| word.to_le_bytes()));
        }
        self.0.update(words.as_flattened());
    }

    /// The digest's first eight bytes.
    pub fn value(&self) -> u64 {
        let mut start = [0; 8];
        self.0.finalize_xof().fill(&mut start);
        u64::from_le_bytes(start)
    }
}
