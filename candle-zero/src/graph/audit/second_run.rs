//! Tells whether a recomputed unit gave what its first run did, without keeping that run's outputs.

use candle_core::{DType, Result, Shape, Tensor};
use candle_zero_kernels::mix;

/// Of each output. Enough to meet a dropout of one in a thousand.
const ELEMENTS: usize = 1 << 12;

/// Some elements of each of a run's outputs, on the host.
pub(crate) struct Excerpt(Vec<(Shape, Vec<f32>)>);

impl Excerpt {
    pub fn of(outputs: &[Tensor]) -> Result<Self> {
        let excerpt = |output: &Tensor| {
            let (mut values, len) = (output.detach().flatten_all()?, output.elem_count());
            if len > ELEMENTS {
                let places = (0..ELEMENTS as u64).map(|at| (mix(0, at) % len as u64) as u32);
                values = values.contiguous()?.index_select(&Tensor::from_iter(places, output.device())?, 0)?;
            }
            let values = if len == 0 { Vec::new() } else { values.to_dtype(DType::F32)?.to_vec1()? };
            Ok((output.shape().clone(), values))
        };
        outputs.iter().map(excerpt).collect::<Result<_>>().map(Self)
    }

    /// Whether they are equal but for the rounding of `dtype`: an op may take another path when it needs no gradient.
    pub fn matches(&self, other: &Self, dtype: DType) -> bool {
        let tolerance: f64 = match dtype {
            DType::BF16 => 5e-2,
            DType::F16 => 1e-2,
            _ => 1e-4,
        };
        let is_close = |first: &[f32], second: &[f32]| {
            // What is not finite is the step's to deal with.
            let pairs = first.iter().zip(second).filter(|(a, b)| a.is_finite() && b.is_finite());
            let (error, size) = pairs
                .map(|(&a, &b)| (f64::from(a), f64::from(b)))
                .fold((0.0, 0.0), |(error, size), (a, b)| (error + (a - b).powi(2), size + a * a));
            error <= tolerance.powi(2) * size
        };
        self.0.len() == other.0.len() && self.0.iter().zip(&other.0).all(|(a, b)| a.0 == b.0 && is_close(&a.1, &b.1))
    }
}
