//! Allocating, filling and storing.

use candle_core::{DType, Device, Result, Shape, Tensor, WithDType};
use half::vec::HalfBitsVecExt;
use half::{bf16, f16};

use crate::cpu::{self, Element};
use crate::{check, host, pages, profile};

/// Where a weight's gradient goes.
#[derive(Clone, Debug)]
pub struct Target {
    /// In f32 or the compute type. It may be a view of a flat buffer.
    pub tensor: Tensor,
    /// Whether to add to what is there. If not, the memory may be uninitialised and is wholly overwritten.
    pub accumulate: bool,
}

/// A tensor to be overwritten: uninitialised on CUDA, and lazily zeroed pages on the CPU.
pub fn empty(shape: impl Into<Shape>, dtype: DType, device: &Device) -> Result<Tensor> {
    let shape = shape.into();
    #[cfg(feature = "cuda")]
    if device.is_cuda() {
        return crate::cuda::uninitialised(shape, dtype, device);
    }
    let count = shape.elem_count();
    match dtype {
        // `vec!` takes zeroed pages from the allocator only for primitive types; it would write each bf16.
        DType::BF16 => Tensor::from_vec(pages::zeroed::<u16>(count).reinterpret_into::<bf16>(), shape, device),
        DType::F16 => Tensor::from_vec(pages::zeroed::<u16>(count).reinterpret_into::<f16>(), shape, device),
        DType::F32 => Tensor::from_vec(pages::zeroed::<f32>(count), shape, device),
        _ => Tensor::zeros(shape, dtype, device),
    }
}

/// A batch's indices or constants on the device. Up to about a megabyte, CUDA stages the copy and the host goes on.
pub(crate) fn upload<T: WithDType>(values: &[T], device: &Device) -> Result<Tensor> {
    let _span = device.is_cuda().then(|| profile::span(profile::Kind::Copy, "upload"));
    Tensor::new(values, device)
}

/// Replaces the first elements of a u32 vector, which keeps its place in memory.
pub fn overwrite(buffer: &Tensor, values: &[u32]) -> Result<()> {
    let start = buffer.narrow(0, 0, values.len())?;
    check::like("overwrite", "the buffer", &start, &[values.len()], &start)?;
    check::typed("overwrite", "the buffer", &start, &[DType::U32], &start)?;
    #[cfg(feature = "cuda")]
    if let Some(gpu) = crate::cuda::Gpu::of(buffer.device())? {
        return crate::cuda::overwrite(&gpu, &start, values);
    }
    host::write(&start, |start| start.copy_from_slice(values))
}

/// Sets every element of a contiguous view, in f32, bf16 or f16.
pub fn fill(out: &Tensor, value: f32) -> Result<()> {
    let _span = profile::op("fill");
    check::flat("fill", "out", out, out.elem_count(), out)?;
    #[cfg(feature = "cuda")]
    if let Some(gpu) = crate::cuda::Gpu::of(out.device())? {
        return gpu.kernel("memory", "fill", [out]).over(out.elem_count(), &[out, &value, &out.elem_count()]);
    }
    fn fill_as<T: Element>(out: &Tensor, value: f32) -> Result<()> {
        host::write(out, |out| cpu::for_rows(out, cpu::TASK, |_, out| out.fill(T::round(value))))
    }
    cpu::with_element!(out.dtype(), T => fill_as::<T>(out, value))
}

/// `out (+)= source * scale`, between contiguous views of equally many elements, each in f32, bf16 or f16. `scale` is
/// one f32 on the device, so that the host need not wait for it.
pub fn store(source: &Tensor, scale: Option<&Tensor>, out: &Target) -> Result<()> {
    const OP: &str = "store";
    let _span = profile::op("store");
    check::flat(OP, "source", source, source.elem_count(), source)?;
    check::flat(OP, "out", &out.tensor, source.elem_count(), source)?;
    if let Some(scale) = scale {
        check::flat(OP, "scale", scale, 1, source)?;
        check::typed(OP, "scale", scale, &[DType::F32], source)?;
    }
    check::apart(OP, "out", &out.tensor, [source])?;
    #[cfg(feature = "cuda")]
    if let Some(gpu) = crate::cuda::Gpu::of(source.device())? {
        let (kernel, count) = (gpu.kernel("memory", OP, [source, &out.tensor]), source.elem_count());
        return kernel.over(count, &[source, &scale, &out.tensor, &out.accumulate, &count]);
    }
    let scale = scale.map_or(Ok(1.0), |scale| host::read(scale, |scale| scale[0]))?;
    cpu::with_element!(source.dtype(), S => {
        cpu::with_element!(out.tensor.dtype(), O => store_on_cpu::<S, O>(source, scale, out))
    })
}

/// [`store`] that overwrites `out`.
pub fn copy(source: &Tensor, out: &Tensor) -> Result<()> {
    store(source, None, &Target { tensor: out.clone(), accumulate: false })
}

/// [`store`] that adds to `sum`.
pub fn add(term: &Tensor, sum: &Tensor) -> Result<()> {
    store(term, None, &Target { tensor: sum.clone(), accumulate: true })
}

/// [`store`] into a new tensor. On a new machine, the driver takes seconds to compile candle's own conversions.
pub fn converted(source: &Tensor, scale: Option<&Tensor>, dtype: DType) -> Result<Tensor> {
    let out = Target { tensor: empty(source.shape(), dtype, source.device())?, accumulate: false };
    store(source, scale, &out).map(|()| out.tensor)
}

fn store_on_cpu<S: Element, O: Element>(source: &Tensor, scale: f32, target: &Target) -> Result<()> {
    let (source, accumulate) = (&*host::span::<S>(source)?, target.accumulate);
    host::write(&target.tensor, |out: &mut [O]| {
        cpu::for_rows(
            out,
            cpu::TASK,
            #[inline(always)]
            move |task, out| {
                let pairs = out.iter_mut().zip(&source[task * cpu::TASK..]);
                if accumulate {
                    for (out, source) in pairs {
                        *out = O::round(out.widen() + source.widen() * scale);
                    }
                } else {
                    for (out, source) in pairs {
                        *out = O::round(source.widen() * scale);
                    }
                }
            },
        )
    })
}

impl Target {
    /// Writes the gradient `values`, or adds them if [`accumulate`](Self::accumulate) is set.
    pub fn store(&self, values: &Tensor) -> Result<()> {
        store(&values.contiguous()?, None, self)
    }

    /// `self (+)= source`, between row views of one shape and compute type.
    pub fn store_rows(&self, source: &Tensor) -> Result<()> {
        const OP: &str = "store_rows";
        let _span = profile::op(OP);
        check::compute_type(OP, source)?;
        check::shape(OP, "out", &self.tensor, source.dims())?;
        check::typed(OP, "out", &self.tensor, &[source.dtype()], source)?;
        check::apart(OP, "out", &self.tensor, [source])?;
        let (from, to) = (check::rows(OP, "source", source)?, check::rows(OP, "out", &self.tensor)?);
        #[cfg(feature = "cuda")]
        if let Some(gpu) = crate::cuda::Gpu::of(source.device())? {
            let (check::Rows { count, width, stride }, Self { tensor, accumulate }) = (from, self);
            let kernel = gpu.kernel("memory", OP, [source]);
            return kernel.over(count * width, &[source, tensor, accumulate, &count, &width, &stride, &to.stride]);
        }
        let (source, accumulate) = (&*host::span::<f32>(source)?, self.accumulate);
        host::write_span(&self.tensor, |out| {
            cpu::for_rows(
                out,
                to.stride,
                #[inline(always)]
                move |row, out: &mut [f32]| {
                    for (out, source) in out.iter_mut().zip(&source[row * from.stride..][..from.width]) {
                        *out = if accumulate { *out + source } else { *source };
                    }
                },
            )
        })
    }
}
