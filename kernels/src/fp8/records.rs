//! Weights in FP8. A block's scale depends on that block alone, so any rank or thread can write its own part.
//!
//! Each write has a turn: the number of updates so far. It sets the significand of all scales, so a weight's nearest code
//! is another in each. An error that stayed the same would be learned: the master weights would take on its opposite, and
//! keep that when they are saved. To round up or down at random would prevent that too, with twice the variance.

use candle_core::{DType, Result, Tensor, bail};

use super::{BLOCK, check_device, code, compute_type};
use crate::{AdamWStep, check, cpu, empty, host};

const OP: &str = "fp8::Records";
const CODES: usize = Records::ELEMENTS;
const BYTES: usize = CODES + 2 * CODES / BLOCK;

/// The weights that lie in some records from an element on.
#[derive(Clone, Debug)]
pub struct Records {
    /// Whole records, in a u8 vector.
    pub bytes: Tensor,
    /// Counted from their first.
    pub first: usize,
}

impl Records {
    /// Those of one record.
    pub const ELEMENTS: usize = 4096;

    /// The bytes of the records that hold so many elements.
    pub fn bytes_of(elements: usize) -> usize {
        elements.div_ceil(CODES) * BYTES
    }

    /// New records of the contiguous `values`.
    pub fn of(values: &Tensor, turn: u64) -> Result<Self> {
        let bytes = empty(Self::bytes_of(values.elem_count()), DType::U8, values.device())?;
        let own = Self { bytes, first: 0 };
        own.write(values, turn).map(|()| own)
    }

    pub(super) fn check(&self, count: usize, beside: &Tensor) -> Result<()> {
        check::contiguous(OP, "the records", &self.bytes)?;
        check::typed(OP, "the records", &self.bytes, &[DType::U8], beside)?;
        check_device(beside.device(), compute_type(beside.device()))?;
        if self.bytes.elem_count() < Self::bytes_of(self.first + count) {
            bail!("{OP}: {count} elements from {} on reach past {:?}", self.first, self.bytes)
        }
        Ok(())
    }

    fn check_for_writing(&self, values: &Tensor) -> Result<()> {
        check::contiguous(OP, "the values", values)?;
        check::typed(OP, "the values", values, &[DType::F32, compute_type(values.device())], values)?;
        if !self.first.is_multiple_of(BLOCK) {
            bail!("{OP}: writing must start with a block, not at element {}", self.first)
        }
        self.check(values.elem_count(), values)
    }

    /// Stores the contiguous `values`, and zeros in the rest of their last block.
    pub fn write(&self, values: &Tensor, turn: u64) -> Result<()> {
        let (_span, count) = (crate::profile::op("fp8_records"), values.elem_count());
        let fraction = code::scale_fraction(turn);
        self.check_for_writing(values)?;
        #[cfg(feature = "cuda")]
        if let Some(gpu) = crate::cuda::Gpu::of(values.device())? {
            let kernel = gpu.kernel("fp8_records_sm90", "write_records", [values]);
            return kernel.over(2 * count, &[values, &self.bytes, &self.first, &fraction, &count]);
        }
        let (values, skipped) = (&*host::span::<f32>(values)?, self.first % CODES);
        let records = self.bytes.narrow(0, self.first / CODES * BYTES, Self::bytes_of(skipped + count))?;
        host::write(&records, |records| {
            cpu::for_rows(
                records,
                BYTES,
                #[inline(always)]
                |record, bytes: &mut [u8]| {
                    let (codes, scales) = bytes.split_at_mut(CODES);
                    for (block, (codes, scale)) in codes.chunks_mut(BLOCK).zip(scales.chunks_mut(2)).enumerate() {
                        let start = (record * CODES + block * BLOCK).wrapping_sub(skipped);
                        if start < count {
                            let mut own = [0.0; BLOCK];
                            own.iter_mut().zip(&values[start..]).for_each(|(own, value)| *own = *value);
                            scale.copy_from_slice(&code::encode_block(own, fraction, codes).to_le_bytes());
                        }
                    }
                },
            )
        })
    }

    /// On the CPU: the code and the scale of an element, from all of the records' `bytes`.
    #[inline(always)]
    pub(super) fn element(&self, bytes: &[u8], index: usize) -> (f32, f32) {
        let (record, place) = (&bytes[(self.first + index) / CODES * BYTES..], (self.first + index) % CODES);
        let scale = &record[CODES + place / BLOCK * 2..];
        (code::decode(record[place]), f32::from_le_bytes([0, 0, scale[0], scale[1]]))
    }

    /// On the CPU: calls `visit` with each run of the `elements` that has one scale: its offset, codes and scale.
    #[inline(always)]
    pub(super) fn for_runs(
        &self,
        bytes: &[u8],
        elements: std::ops::Range<usize>,
        mut visit: impl FnMut(usize, &[u8], f32),
    ) {
        let mut index = elements.start;
        while index < elements.end {
            let at = self.first + index;
            let (len, place) = ((BLOCK - at % BLOCK).min(elements.end - index), at / CODES * BYTES + at % CODES);
            visit(index - elements.start, &bytes[place..][..len], self.element(bytes, index).1);
            index += len;
        }
    }

    /// The values of so many elements, as a new vector in the compute type.
    pub fn read(&self, count: usize) -> Result<Tensor> {
        let (_span, device) = (crate::profile::op("fp8_records"), self.bytes.device());
        self.check(count, &self.bytes)?;
        let values = empty(count, compute_type(device), device)?;
        #[cfg(feature = "cuda")]
        if let Some(gpu) = crate::cuda::Gpu::of(device)? {
            let kernel = gpu.kernel("fp8_records_sm90", "read_records", []);
            return kernel.over(count, &[&self.bytes, &self.first, &values, &count]).map(|()| values);
        }
        let bytes = &*host::span::<u8>(&self.bytes)?;
        let read = |index, value: &mut [f32]| {
            let (code, scale) = self.element(bytes, index);
            value[0] = code * scale;
        };
        host::write(&values, |values| cpu::for_rows(values, 1, read)).map(|()| values)
    }

    /// [`adamw`](crate::adamw) on the master weights and the two moments, with the new weights written here.
    pub fn adamw(&self, state: [&Tensor; 3], grad: &Tensor, step: &AdamWStep) -> Result<()> {
        let (count, fused) = (grad.elem_count(), self.fused_adamw(state, grad, step)?);
        if fused == count {
            return Ok(());
        }
        let rest = |all: &Tensor| all.flatten_all()?.narrow(0, fused, count - fused);
        crate::adamw(&rest(state[0])?, &rest(state[1])?, &rest(state[2])?, &rest(grad)?, None, step)?;
        Self { first: self.first + fused, ..self.clone() }.write(&rest(state[0])?, step.step)
    }

    /// Returns how many elements it has updated: on a GPU, all whole blocks of aligned arrays.
    #[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
    fn fused_adamw(&self, state: [&Tensor; 3], grad: &Tensor, step: &AdamWStep) -> Result<usize> {
        crate::adamw::check_operands(state, grad, None)?;
        self.check_for_writing(state[0])?;
        #[cfg(feature = "cuda")]
        if let Some(gpu) = crate::cuda::Gpu::of(grad.device())?
            && let mut all = state.into_iter().chain([grad]).map(crate::cuda::address)
            && all.try_fold(0, |all, own| own.map(|own| all | own))?.is_multiple_of(16)
        {
            let (_span, count) = (crate::profile::op("adamw"), grad.elem_count() / BLOCK * BLOCK);
            let ([master, first, second], factors) = (state, crate::adamw::Factors::new(step)?);
            let kernel = gpu.kernel("fp8_records_sm90", "adamw", [grad]);
            let fraction = code::scale_fraction(step.step);
            kernel.over(
                2 * count,
                &[master, first, second, grad, &self.bytes, &self.first, &fraction, &factors, &count],
            )?;
            return Ok(count);
        }
        Ok(0)
    }
}
