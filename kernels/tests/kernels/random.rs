use std::collections::HashSet;

use candle_core::Result;
use candle_zero_kernels::{Distribution, fill_random, mix};

use crate::support::*;

const NORMAL: Distribution = Distribution::Normal { mean: 1.0, std: 2.0 };
const UNIFORM: Distribution = Distribution::Uniform { low: -1.0, high: 3.0 };

fn draw(backend: &Backend, distribution: Distribution, key: u64, first: usize, count: usize) -> Result<Vec<f32>> {
    let out = backend.f32().poisoned(count)?;
    fill_random(&out, distribution, key, first)?;
    values(&out)
}

#[test]
fn values_depend_on_key_and_index_alone() -> Result<()> {
    const FIRST: usize = (1 << 32) - 1000;
    let backends = backends()?;
    for distribution in [NORMAL, UNIFORM] {
        let on_cpu = draw(&backends[0], distribution, 7, FIRST, 70_000)?;
        for backend in &backends {
            let whole = draw(backend, distribution, 7, FIRST, 70_000)?;
            assert!(whole.iter().zip(&on_cpu).all(|(a, b)| (a - b).abs() < 1e-5), "{backend:?}, {distribution:?}");
            for (start, count) in [(0, 0), (3, 57), (33_333, 36_667)] {
                assert!(draw(backend, distribution, 7, FIRST + start, count)? == whole[start..start + count]);
            }
            assert_ne!(draw(backend, distribution, 8, FIRST, 4)?, whole[..4]);
        }
    }
    Ok(())
}

#[test]
fn values_follow_their_distribution() -> Result<()> {
    const COUNT: usize = 400_000;
    // Points of each distribution function; the normal's are at -3, -1, 0, 0.5 and 2 standard deviations.
    let normal = [(-5.0, 0.00135), (-1.0, 0.158_655), (1.0, 0.5), (2.0, 0.691_462), (5.0, 0.977_250)];
    let uniform = [(-1.0, 0.0), (-0.6, 0.1), (1.0, 0.5), (2.0, 0.75), (3.0, 1.0)];
    for (distribution, points) in [(NORMAL, normal), (UNIFORM, uniform)] {
        let drawn = draw(&backends()?[0], distribution, 1, 0, COUNT)?;
        for (bound, share) in points {
            let below = drawn.iter().filter(|&&value| value < bound).count() as f64 / COUNT as f64;
            let deviation = f64::sqrt(share * (1.0 - share) / COUNT as f64);
            assert!((below - share).abs() <= 4.0 * deviation, "{distribution:?}: {below} below {bound}");
        }
    }
    Ok(())
}

#[test]
fn small_keys_and_values_mix_to_different_keys() {
    let keys: HashSet<u64> = (0..100).flat_map(|key| (0..100).map(move |value| mix(key, value))).collect();
    assert_eq!(keys.len(), 100 * 100);
}
