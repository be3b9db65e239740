//! Drawn tokens against the distribution that transformers' filters leave.

use candle_core::{DType, Device, Result, Tensor};
use candle_zero_kernels::{Draw, Replay, empty, mix, overwrite};

use crate::support::*;

fn keys(rows: usize, seed: u64) -> Vec<u32> {
    (0..rows as u64).map(|row| mix(seed, row)).flat_map(|key| [key as u32, (key >> 32) as u32]).collect()
}

fn drawn(draw: Draw, logits: &Tensor) -> Result<Vec<u32>> {
    let (rows, device) = (logits.dim(0)?, logits.device());
    let chosen = empty(rows, DType::U32, device)?;
    draw.run(logits, &Tensor::new(keys(rows, 1), device)?, &chosen)?;
    chosen.to_vec1()
}

/// In f64, by sorting.
fn probabilities(logits: &[f32], Draw { temperature, top_p, top_k }: Draw) -> Vec<f64> {
    let mut all = Vec::from_iter(logits.iter().map(|&logit| f64::from(logit / temperature).exp()));
    let above = |all: &[f64], own: f64| Vec::from_iter(all.iter().copied().filter(|&other| other > own));
    all =
        all.iter().map(|&own| if top_k == 0 || above(&all, own).len() < top_k as usize { own } else { 0.0 }).collect();
    let allowed = f64::from(top_p) * all.iter().sum::<f64>();
    all = all.iter().map(|&own| if above(&all, own).iter().sum::<f64>() < allowed { own } else { 0.0 }).collect();
    let total: f64 = all.iter().sum();
    all.into_iter().map(|own| own / total).collect()
}

/// Pearson's statistic has a mean of the degrees of freedom, and twice that as its variance.
#[test]
fn draws_follow_the_filtered_softmax() -> Result<()> {
    const DRAWS: usize = 20_000;
    for backend in backends()? {
        let logits = values(&backend.place(&(random(53, 1)? * 2.0)?)?)?;
        let rows = backend.place(&Tensor::new(vec![logits.clone(); DRAWS], &Device::Cpu)?)?;
        for (temperature, top_p, top_k) in
            [(1.0, 1.0, 0), (0.7, 1.0, 0), (1.5, 1.0, 9), (1.0, 0.6, 0), (0.8, 0.8, 20), (1.0, 1.0, 999)]
        {
            let (draw, mut counts) = (Draw { temperature, top_p, top_k }, vec![0.0; logits.len()]);
            drawn(draw, &rows)?.into_iter().for_each(|token| counts[token as usize] += 1.0);
            let expected = Vec::from_iter(probabilities(&logits, draw).into_iter().map(|share| share * DRAWS as f64));
            let term = |(count, expected): (&f64, &f64)| {
                if count == expected { 0.0 } else { (count - expected).powi(2) / expected }
            };
            let statistic: f64 = counts.iter().zip(&expected).map(term).sum();
            let freedom = expected.iter().filter(|&&own| own > 0.0).count() as f64 - 1.0;
            assert!(
                statistic < freedom + 4.0 * (2.0 * freedom).sqrt(),
                "{draw:?} on {backend:?}: {statistic} for {freedom}"
            );
        }
    }
    Ok(())
}

#[test]
fn every_device_draws_the_same_tokens_from_a_large_vocabulary() -> Result<()> {
    for backend in backends()? {
        for vocabulary in [1, 4096, 128_257] {
            let logits = backend.place_at(&(random((12, vocabulary), 2)? * 9.0)?, vocabulary % 8)?;
            for (temperature, top_p, top_k) in
                [(0.0, 1.0, 0), (1.0, 1.0, 0), (0.6, 0.9, 0), (1.0, 1.0, 50), (1.3, 0.5, 700)]
            {
                let draw = Draw { temperature, top_p, top_k };
                assert_eq!(
                    drawn(draw, &logits)?,
                    drawn(draw, &on_host(&logits)?)?,
                    "{draw:?}, {vocabulary} on {backend:?}"
                );
            }
        }
    }
    Ok(())
}

#[test]
fn the_first_of_the_likeliest_is_greedy_and_broken_logits_give_no_token() -> Result<()> {
    let (low, high) = (f32::NEG_INFINITY, f32::INFINITY);
    for backend in backends()? {
        let rows = [[1.0, 3.0, 3.0], [low, low, -9.0], [1.0, f32::NAN, 2.0], [high, 0.0, 0.0], [low; 3]];
        let logits = backend.place(&Tensor::new(&rows, &Device::Cpu)?)?;
        assert_eq!(drawn(Draw::GREEDY, &logits)?, [1, 2, Draw::NO_TOKEN, Draw::NO_TOKEN, Draw::NO_TOKEN]);
        assert_eq!(
            drawn(Draw { temperature: 1.0, top_p: 0.9, top_k: 2 }, &logits)?[1..],
            drawn(Draw::GREEDY, &logits)?[1..]
        );
    }
    Ok(())
}

#[test]
fn a_replay_reads_the_values_of_its_own_turn() -> Result<()> {
    for backend in backends()? {
        let (logits, draw) = (backend.random((9, 300), 1)?, Draw { temperature: 1.0, ..Draw::GREEDY });
        let [own_keys, chosen, expected] = [18, 9, 9].map(|count| empty(count, DType::U32, &backend.device).unwrap());
        let (mut replay, calls) = (Replay::default(), std::cell::Cell::new(0));
        for turn in 0..5 {
            overwrite(&own_keys, &keys(9, turn))?;
            replay.run(&backend.device, || {
                calls.set(calls.get() + 1);
                let copied = empty(logits.shape(), backend.dtype, &backend.device)?;
                candle_zero_kernels::copy(&logits, &copied)?;
                draw.run(&copied, &own_keys, &chosen)
            })?;
            draw.run(&logits, &own_keys, &expected)?;
            assert_eq!(chosen.to_vec1::<u32>()?, expected.to_vec1::<u32>()?, "turn {turn} on {backend:?}");
        }
        println!("{backend:?}: {} calls", calls.get());
    }
    Ok(())
}
