//! cuBLASLt's fault in products whose sum is split into parts (split-K).
//!
//! From CUDA 12.6 Update 2 until 13.4 Update 1, on Hopper and Blackwell, algorithm 66 leaves the last terms out of the
//! sum if the splits do not divide their number and the quotient is a multiple of the kernel's stage (issue 6580689 of
//! NVIDIA's release notes). A weight's gradient has a term for each token, so any number occurs.

const FAULTY_ALGORITHM: i32 = 66;
/// Every stage that cuBLASLt has is a multiple of this.
const SMALLEST_STAGE: usize = 8;

/// The most splits, up to those that cuBLASLt chose, with which `algorithm` sums all of its `terms`.
pub(super) fn safe_splits(algorithm: i32, chosen: i32, terms: usize) -> i32 {
    if algorithm != FAULTY_ALGORITHM || chosen <= 1 {
        return chosen;
    }
    let is_safe = |splits: usize| terms.is_multiple_of(splits) || !(terms / splits).is_multiple_of(SMALLEST_STAGE);
    (2..=chosen).rev().find(|&splits| is_safe(splits as usize)).unwrap_or(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What the faulty kernel sums: each part has the quotient's terms, rounded up to whole stages.
    fn summed(terms: usize, splits: usize, stage: usize) -> usize {
        if splits == 1 { terms } else { terms.min(splits * (terms / splits).next_multiple_of(stage)) }
    }

    #[test]
    fn no_term_is_left_out() {
        assert_eq!(summed(11_528, 9, 64), 11_520, "the known case on an H100");
        for (terms, chosen) in (1..20_000).flat_map(|terms| [2, 3, 9, 16, 45].map(|chosen| (terms, chosen))) {
            let splits = safe_splits(FAULTY_ALGORITHM, chosen, terms);
            assert!((1..=chosen).contains(&splits));
            for stage in [8, 16, 32, 64, 128, 256] {
                assert_eq!(summed(terms, splits as usize, stage), terms, "{splits} splits in stages of {stage}");
            }
        }
    }

    #[test]
    fn a_sound_choice_is_kept() {
        assert_eq!(safe_splits(FAULTY_ALGORITHM, 9, 11_528), 8);
        for (algorithm, chosen, terms) in [(23, 9, 11_528), (66, 8, 16_384), (66, 3, 16_384), (66, 1, 7), (66, -2, 7)] {
            assert_eq!(safe_splits(algorithm, chosen, terms), chosen);
        }
    }
}
