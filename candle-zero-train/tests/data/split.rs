//! A share that is held out for evaluation.

use candle_zero_train::Dataset;

use crate::model::{Model, assert_refused, max_length, sample, samples};

/// Each sample's first token is its number.
fn numbered(len: u32) -> Dataset {
    Dataset::from_samples((0..len).map(|number| sample(&vec![number; 1 + number as usize % 3], &[1])).collect())
        .unwrap()
}

fn numbers(dataset: &Dataset) -> Vec<u32> {
    samples(dataset).iter().map(|sample| sample.input_ids[0]).collect()
}

#[test]
fn every_sample_is_on_one_side_and_the_seed_decides_which() {
    let split = |seed| numbered(100).hold_out(0.07, seed).unwrap();
    let (kept, held) = split(1);
    assert_eq!((kept.len(), held.len()), (93, 7));
    assert!(numbers(&held).is_sorted());
    assert!(numbers(&kept).into_iter().eq((0..100).filter(|number| !numbers(&held).contains(number))));
    for part in [&kept, &held] {
        let tokens = samples(part).iter().map(|sample| sample.input_ids.len()).sum();
        assert_eq!(part.tokens(0..part.len(), true), (tokens, part.len()));
    }
    assert_eq!((numbers(&split(1).1), split(1).0.fingerprint()), (numbers(&held), kept.fingerprint()));
    assert_ne!(numbers(&split(2).1), numbers(&held));
    assert!(![split(2).0.fingerprint(), held.fingerprint(), numbered(100).fingerprint()].contains(&kept.fingerprint()));
}

#[test]
fn both_sides_need_a_sample() {
    assert_eq!(numbered(2).hold_out(0.001, 0).unwrap().1.len(), 1);
    assert_refused(numbered(2).hold_out(0.9, 0), "leaves none of the 2 sample(s) to train on");
    for share in [0.0, 1.0, 10.0, f64::NAN] {
        assert_refused(numbered(9).hold_out(share, 0), "must be above 0 and below 1");
    }
}

#[test]
fn the_samples_of_one_row_stay_together() {
    let row = |(letter, index): (char, usize)| format!("{}\n\n", letter.to_string().repeat(1 + index % 3 * 6));
    let text: String = ('a'..='j').zip(0..).map(row).collect();
    let letters = |part: &Dataset| {
        let mut ids: Vec<_> =
            samples(part).into_iter().flat_map(|sample| sample.input_ids).filter(|&id| id > 1).collect();
        ids.dedup();
        ids
    };
    for seed in 0..8 {
        let whole = Model::decoder().dataset("a.txt", &text, &max_length(4)).unwrap();
        let (len, (kept, held)) = (whole.len(), whole.hold_out(0.3, seed).unwrap());
        assert_eq!((letters(&kept).len(), letters(&held).len(), kept.len() + held.len()), (7, 3, len));
    }
}
