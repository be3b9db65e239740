//! bitsandbytes' 4-bit normal floats.
//!
//! Each block of 64 values has a scale, which is its largest magnitude, and each value the code of the nearest of 16
//! levels. With double quantization the scales' mean is set aside, and what is left of them is coded in the same way:
//! in groups of 256, with 256 levels. A tensor is one record of bytes, whose parts start at multiples of 16:
//!
//! ```text
//! | codes, the first in the high bits | scales in f32 |
//! | codes                             | scales' codes | groups' scales | the mean | the 256 levels |
//! ```

use std::ops::Range;
use std::sync::LazyLock;

use candle_core::{DType, Device, Result, Tensor, bail};

use crate::cpu::{self, Element};
use crate::{check, empty, host};

const OP: &str = "nf4";
const GROUP: usize = 256;

/// bitsandbytes' "dynamic map": for each of seven decades, the middles of twice as many even steps as in the one below.
/// The 8-bit optimizer has these levels too, but rounds them from f64, and its checkpoints depend on that.
static SCALE_LEVELS: LazyLock<Vec<f32>> = LazyLock::new(|| {
    let mut all = vec![0.0, 1.0];
    for (decade, factor) in [1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1.0].into_iter().enumerate() {
        let (steps, step) = (1 << decade, (1.0 - 0.1f32) / (1 << decade) as f32);
        // From the nearer end, as `torch.linspace` rounds them.
        let bound = |at: i32| {
            if 2 * at < steps { step.mul_add(at as f32, 0.1) } else { step.mul_add((at - steps) as f32, 1.0) }
        };
        all.extend((0..steps).map(|at| factor * ((bound(at) + bound(at + 1)) / 2.0)).flat_map(|own| [own, -own]));
    }
    all.sort_by(f32::total_cmp);
    all
});

/// A format of frozen weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Nf4 {
    /// Whether the scales take 8 bits and not 32, which saves 0.37 bits a weight.
    pub double_quant: bool,
}

/// Where a record's parts start. `cuda/nf4.cu` has the same fields.
#[derive(Clone, Copy)]
#[repr(C)]
struct Record {
    levels: [f32; 16],
    elements: usize,
    bytes: usize,
    scales_at: usize,
    of_groups_at: usize,
    offset_at: usize,
    table_at: usize,
    double_quant: bool,
}

#[cfg(feature = "cuda")]
impl crate::cuda::Argument for Record {}

impl Record {
    fn scale(&self, record: &[u8], block: usize) -> f32 {
        let single = |at: usize, index: usize| f32::from_le_bytes(record[at..].as_chunks().0[index]);
        if !self.double_quant {
            return single(self.scales_at, block);
        }
        single(self.table_at, record[self.scales_at + block].into()) * single(self.of_groups_at, block / GROUP)
            + single(self.offset_at, 0)
    }

    /// The values of one block.
    #[inline(always)]
    fn write<T: Element>(&self, record: &[u8], block: usize, out: &mut [T]) {
        let scale = self.scale(record, block);
        let levels = self.levels.map(|level| T::round(level * scale));
        for (pair, codes) in out.chunks_mut(2).zip(&record[block * Nf4::BLOCK / 2..]) {
            pair.iter_mut().zip([codes >> 4, codes & 15]).for_each(|(out, code)| *out = levels[usize::from(code)]);
        }
    }
}

impl Nf4 {
    /// The values that share a scale.
    pub const BLOCK: usize = 64;
    /// The scales that share one of their own.
    pub const GROUP: usize = GROUP;
    /// What the codes stand for.
    pub const LEVELS: [f32; 16] = [
        -1.0,
        -0.696_192_8,
        -0.525_073_05,
        -0.394_917_5,
        -0.284_441_38,
        -0.184_773_43,
        -0.091_050_036,
        0.0,
        0.079_580_3,
        0.160_930_2,
        0.246_112_3,
        0.337_915_24,
        0.440_709_83,
        0.562_617,
        0.722_956_84,
        1.0,
    ];

    fn record(self, elements: usize) -> Record {
        let (blocks, Self { double_quant }) = (elements.div_ceil(Self::BLOCK), self);
        let scales_at = blocks * Self::BLOCK / 2;
        let of_groups_at = scales_at + (blocks * if double_quant { 1 } else { 4 }).next_multiple_of(16);
        let offset_at = of_groups_at + (4 * blocks.div_ceil(GROUP)).next_multiple_of(16);
        let (table_at, levels) = (offset_at + 16, Self::LEVELS);
        let bytes = if double_quant { table_at + 4 * 256 } else { of_groups_at };
        Record { levels, elements, bytes, scales_at, of_groups_at, offset_at, table_at, double_quant }
    }

    /// The length of a record of so many values.
    pub fn bytes(self, elements: usize) -> usize {
        self.record(elements).bytes
    }

    /// The bytes of each of a record's two or five parts, without padding.
    pub fn parts(self, elements: usize) -> Vec<usize> {
        let blocks = elements.div_ceil(Self::BLOCK);
        match self.double_quant {
            true => vec![elements.div_ceil(2), blocks, 4 * blocks.div_ceil(GROUP), 4, 4 * 256],
            false => vec![elements.div_ceil(2), 4 * blocks],
        }
    }

    /// A record on the CPU, from the little-endian bytes of its `parts`.
    pub fn join(self, elements: usize, parts: &[&[u8]]) -> Result<Tensor> {
        let (own, lens) = (self.record(elements), self.parts(elements));
        if !parts.iter().map(|part| part.len()).eq(lens.iter().copied()) {
            bail!("{OP}: {elements} values need parts of {lens:?} bytes")
        }
        let mut record = vec![0; own.bytes];
        for (part, at) in parts.iter().zip([0, own.scales_at, own.of_groups_at, own.offset_at, own.table_at]) {
            record[at..][..part.len()].copy_from_slice(part);
        }
        if !(0..elements.div_ceil(Self::BLOCK)).all(|block| own.scale(&record, block).is_finite()) {
            bail!("{OP}: a scale is not finite")
        }
        Tensor::new(record, &Device::Cpu)
    }

    /// The record of contiguous f32 `values`, on their device. Every device gives the same one.
    pub fn quantize(self, values: &Tensor) -> Result<Tensor> {
        let _span = crate::profile::op("quantize");
        check::typed(OP, "the values", values, &[DType::F32], values)?;
        check::contiguous(OP, "the values", values)?;
        let (own, device) = (self.record(values.elem_count()), values.device());
        let record = empty(own.bytes, DType::U8, device)?;
        let (codes, scales) = (record.narrow(0, 0, own.scales_at)?, own.elements.div_ceil(Self::BLOCK));
        let scales = write_codes(&own, values, &codes, empty(scales, DType::F32, device)?)?;
        if !scales.iter().all(|scale| scale.is_finite()) {
            bail!("{OP}: a weight is not finite")
        }
        let mut rest = vec![0; own.bytes - own.scales_at];
        let mut put = |at: usize, values: &[f32]| {
            let places = rest[at - own.scales_at..].as_chunks_mut().0.iter_mut();
            places.zip(values).for_each(|(place, value)| *place = value.to_le_bytes());
        };
        if self.double_quant {
            let mean = (scales.iter().map(|&scale| f64::from(scale)).sum::<f64>() / scales.len() as f64) as f32;
            let left: Vec<f32> = scales.iter().map(|scale| scale - mean).collect();
            put(own.of_groups_at, &Vec::from_iter(left.chunks(GROUP).map(largest)));
            put(own.offset_at, &[mean]);
            put(own.table_at, &SCALE_LEVELS);
            let bounds = bounds(&SCALE_LEVELS);
            cpu::for_rows(&mut rest[..left.len()], GROUP, |group, out| {
                let codes = codes_of(&left[group * GROUP..][..out.len()], GROUP, &bounds);
                out.iter_mut().zip(codes).for_each(|(out, code)| *out = code);
            });
        } else {
            put(own.scales_at, &scales);
        }
        record.slice_set(&Tensor::new(rest, device)?, 0, own.scales_at).map(|()| record)
    }

    /// Fills the contiguous `out` with the values of `records` that follow each other, and have `elements` each.
    pub fn dequantize(self, records: &Tensor, elements: usize, out: &Tensor) -> Result<()> {
        let _span = crate::profile::op("dequantize");
        let (own, count) = (self.record(elements), out.elem_count().checked_div(elements).unwrap_or(0));
        check::flat(OP, "out", out, count * elements, out)?;
        check::typed(OP, "the records", records, &[DType::U8], out)?;
        check::like(OP, "the records", records, &[count * own.bytes], records)?;
        #[cfg(feature = "cuda")]
        if let Some(gpu) = crate::cuda::Gpu::of(out.device())? {
            const ROUNDS: usize = 4;
            let mut grid = crate::cuda::Grid::of_packs(elements.div_ceil(ROUNDS));
            grid.blocks[1] = count;
            return gpu.kernel(OP, "dequantize", [out]).launch(grid, &[&own, records, out]);
        }
        fn on_cpu<T: Element>(own: &Record, records: &[u8], out: &Tensor) -> Result<()> {
            host::write(out, |out: &mut [T]| {
                for (record, out) in records.chunks(own.bytes.max(1)).zip(out.chunks_mut(own.elements.max(1))) {
                    cpu::for_rows(out, Nf4::BLOCK, |block, out| own.write(record, block, out));
                }
            })
        }
        cpu::with_element!(out.dtype(), T => on_cpu::<T>(&own, &host::span(records)?, out))
    }

    /// A `range` of the values of a record on the CPU, which has `elements`.
    pub fn values(self, record: &Tensor, elements: usize, range: Range<usize>) -> Result<Vec<f32>> {
        let (own, first) = (self.record(elements), range.start / Self::BLOCK);
        check::shape(OP, "the record", record, &[own.bytes])?;
        let (record, mut values) = (&*host::span(record)?, vec![0.0; range.end.min(elements) - first * Self::BLOCK]);
        cpu::for_rows(&mut values, Self::BLOCK, |block, out| own.write(record, first + block, out));
        Ok(values.split_off(range.start % Self::BLOCK))
    }
}

/// Returns the blocks' scales, for which a GPU needs the room `scales`.
fn write_codes(own: &Record, values: &Tensor, codes: &Tensor, scales: Tensor) -> Result<Vec<f32>> {
    #[cfg(feature = "cuda")]
    if let Some(gpu) = crate::cuda::Gpu::of(values.device())? {
        gpu.kernel(OP, "quantize", []).over(2 * own.scales_at, &[own, values, codes, &scales])?;
        return scales.to_vec1();
    }
    let (values, bounds) = (&*host::span::<f32>(values)?, bounds(&own.levels));
    let block = |index: usize| &values[index * Nf4::BLOCK..own.elements.min((index + 1) * Nf4::BLOCK)];
    host::write(codes, |codes: &mut [u8]| {
        cpu::for_rows(codes, Nf4::BLOCK / 2, |index, out| {
            // The code of zero.
            let mut codes = codes_of(block(index), Nf4::BLOCK, &bounds).chain(std::iter::repeat(7));
            out.iter_mut().for_each(|out| *out = codes.by_ref().take(2).fold(0, |high, low| high << 4 | low));
        })
    })?;
    host::write(&scales, |scales| cpu::for_rows(scales, 1, |index, out| out[0] = largest(block(index))))?;
    scales.to_vec1()
}

/// Compared as bits, so that a NaN is the largest.
fn largest(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0))
}

fn bounds(levels: &[f32]) -> Vec<f32> {
    levels.windows(2).map(|pair| (pair[0] + pair[1]) / 2.0).collect()
}

/// bitsandbytes multiplies a block that is `whole` by its scale's inverse, and divides a shorter one.
fn codes_of(block: &[f32], whole: usize, bounds: &[f32]) -> impl Iterator<Item = u8> {
    let scale = largest(block).max(1e-38);
    let scaled = move |value: &f32| if block.len() == whole { value * scale.recip() } else { value / scale };
    block.iter().map(scaled).map(|value| bounds.partition_point(|&bound| bound < value) as u8)
}
