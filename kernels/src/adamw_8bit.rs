//! AdamW with moments of one byte each, after Dettmers and others, "8-bit Optimizers via Block-wise Quantization".
//!
//! A block's moments are divided by the largest of them, and each is stored as the nearest of 256 levels. The levels
//! span seven decades, with twice as many in each decade as in the one below it.

use std::sync::LazyLock;

use candle_core::{DType, Result, Tensor};
use rayon::prelude::*;

use crate::adamw::{Factors, update_task};
use crate::cpu::{self, Element, TASK};
use crate::{AdamWStep, check, host};

/// The elements that share a scale. `cuda/adamw.cu` has the same number.
pub const BLOCK: usize = 256;

/// One moment. Zeros are a valid start.
#[derive(Clone, Copy, Debug)]
pub struct Quantized<'a> {
    /// A u8 for each element.
    pub codes: &'a Tensor,
    /// An f32 for each [`BLOCK`] elements, or for the fewer that are left.
    pub scales: &'a Tensor,
}

struct Levels {
    /// Ascending.
    values: [f32; 256],
    /// Where each code takes over from the one below. The first stands for the one after the last, which never does.
    starts: [f32; 256],
    /// By the upper half of an f32's bits, the code of the lowest number that has them. No two starts share a half.
    rough: Vec<u8>,
}

/// For the first moment, which has a sign, and the second.
static LEVELS: LazyLock<[Levels; 2]> = LazyLock::new(|| [Levels::new(true), Levels::new(false)]);

impl Levels {
    fn new(signed: bool) -> Self {
        let mut values = vec![0.0, 1.0];
        for decade in 0..7 {
            let count = 1 << (decade + i32::from(!signed));
            for index in 0..count {
                let value = (10f64.powi(decade - 6) * (0.1 + 0.9 * (f64::from(index) + 0.5) / f64::from(count))) as f32;
                values.extend(signed.then_some(-value).into_iter().chain([value]));
            }
        }
        values.sort_by(f32::total_cmp);
        let mut starts = std::array::from_fn(|code| (values[code.saturating_sub(1)] + values[code]) / 2.0);
        if !signed {
            // A second moment that was rounded to zero beside a first that was not would leave only epsilon to divide by.
            starts[1] = f32::MIN_POSITIVE;
        }
        starts[0] = f32::INFINITY;
        let rough = |half: u32| {
            let lowest = f32::from_bits(half << 16).min(f32::from_bits(half << 16 | 0xffff));
            starts[1..].partition_point(|&start| start <= lowest) as u8
        };
        Self { values: std::array::from_fn(|code| values[code]), rough: (0..1 << 16).map(rough).collect(), starts }
    }

    fn decode(&self, codes: &[u8], scale: f32) -> [f32; BLOCK] {
        let mut moments = [0.0; BLOCK];
        moments.iter_mut().zip(codes).for_each(|(moment, &code)| *moment = self.values[usize::from(code)] * scale);
        moments
    }

    /// Returns the scale.
    fn encode(&self, mut moments: [f32; BLOCK], codes: &mut [u8]) -> f32 {
        let scale = cpu::max_of(&moments, f32::abs);
        moments.iter_mut().for_each(|moment| *moment /= scale.max(f32::MIN_POSITIVE));
        for (code, moment) in codes.iter_mut().zip(moments) {
            let rough = self.rough[(moment.to_bits() >> 16) as usize];
            *code = rough + u8::from(moment >= self.starts[usize::from(rough.wrapping_add(1))]);
        }
        scale
    }
}

/// [`adamw`](crate::adamw) with quantized moments, over contiguous views of different storages that begin with a block.
/// The update uses the new moments before they are rounded.
pub fn adamw_8bit(master: &Tensor, moments: [Quantized; 2], grad: &Tensor, step: &AdamWStep) -> Result<()> {
    const OP: &str = "adamw_8bit";
    let _span = crate::profile::op("adamw_8bit");
    let (count, [first, second]) = (grad.elem_count(), moments);
    check::flat(OP, "grad", grad, count, grad)?;
    let mut checked = vec![grad];
    let state = moments.into_iter().flat_map(|Quantized { codes, scales }| {
        [("codes", codes, count, DType::U8), ("scales", scales, count.div_ceil(BLOCK), DType::F32)]
    });
    for (name, tensor, len, dtype) in state.chain([("master", master, count, DType::F32)]) {
        check::shape(OP, name, tensor, &[len])?;
        check::contiguous(OP, name, tensor)?;
        check::typed(OP, name, tensor, &[dtype], grad)?;
        check::apart(OP, name, tensor, checked.iter().copied())?;
        checked.push(tensor);
    }
    let factors = Factors::new(step)?;
    #[cfg(feature = "cuda")]
    if let Some(gpu) = crate::cuda::Gpu::of(grad.device())? {
        let levels: Vec<f32> = LEVELS.iter().flat_map(|levels| [levels.values, levels.starts]).flatten().collect();
        let levels = crate::memory::upload(&levels, grad.device())?;
        return gpu.kernel("adamw", "adamw_8bit", [grad]).launch(
            crate::cuda::Grid::new(count.div_ceil(BLOCK).min(32 * gpu.multiprocessors()), BLOCK),
            &[master, first.codes, first.scales, second.codes, second.scales, grad, &levels, &factors, &count],
        );
    }
    let update = cpu::with_element!(grad.dtype(), G => update_on_cpu::<G>);
    host::write(master, |master| {
        write(first, |first| write(second, |second| update(master, [first, second], grad, factors)))
    })???
}

type Slices<'a> = (&'a mut [u8], &'a mut [f32]);

fn write<R>(moment: Quantized, work: impl FnOnce(Slices) -> R) -> Result<R> {
    host::write(moment.codes, |codes| host::write(moment.scales, |scales| work((codes, scales))))?
}

fn update_on_cpu<G: Element>(master: &mut [f32], moments: [Slices; 2], grad: &Tensor, factors: Factors) -> Result<()> {
    let (grad, [first_levels, second_levels]) = (&*host::span::<G>(grad)?, &*LEVELS);
    let [first, second] = moments.map(|(codes, scales)| codes.par_chunks_mut(BLOCK).zip(scales.par_iter_mut()));
    let blocks = (master.par_chunks_mut(BLOCK), first, second, grad.par_chunks(BLOCK)).into_par_iter();
    blocks.with_min_len(TASK / BLOCK).for_each(|(master, first, second, grad)| {
        let (mut m, mut v) = (first_levels.decode(first.0, *first.1), second_levels.decode(second.0, *second.1));
        update_task::<G, f32>((master, &mut m, &mut v), grad, &mut [], factors);
        (*first.1, *second.1) = (first_levels.encode(m, first.0), second_levels.encode(v, second.0));
    });
    Ok(())
}
