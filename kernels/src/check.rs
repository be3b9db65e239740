//! Checks of operands. The kernels index raw memory, so every entry point passes these before it runs one.

use candle_core::{DType, Result, Storage, Tensor, bail};

/// Where the rows of a row view lie, in elements from its first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Rows {
    pub count: usize,
    pub width: usize,
    /// At least `width`.
    pub stride: usize,
}

/// The layout of a row view.
pub(crate) fn rows(op: &str, name: &str, tensor: &Tensor) -> Result<Rows> {
    match (tensor.dims(), tensor.stride()) {
        (&[count, width], _) if tensor.is_contiguous() || count * width == 0 => {
            Ok(Rows { count, width, stride: width })
        }
        (&[count, width], &[stride, step]) if (step == 1 || width == 1) && stride >= width => {
            Ok(Rows { count, width, stride })
        }
        (dims, strides) => {
            bail!("{op}: {name} must have two axes and contiguous rows, but has shape {dims:?} and strides {strides:?}")
        }
    }
}

/// The rows and columns of a contiguous matrix.
pub(crate) fn matrix(op: &str, name: &str, tensor: &Tensor) -> Result<(usize, usize)> {
    contiguous(op, name, tensor)?;
    rows(op, name, tensor).map(|rows| (rows.count, rows.width))
}

pub(crate) fn contiguous(op: &str, name: &str, tensor: &Tensor) -> Result<()> {
    if !tensor.is_contiguous() && tensor.elem_count() > 0 {
        bail!("{op}: {name} must be contiguous, but has shape {:?} and strides {:?}", tensor.dims(), tensor.stride())
    }
    Ok(())
}

pub(crate) fn shape(op: &str, name: &str, tensor: &Tensor, dims: &[usize]) -> Result<()> {
    if tensor.dims() != dims {
        bail!("{op}: {name} must have shape {dims:?}, but has {:?}", tensor.dims())
    }
    Ok(())
}

/// `tensor` has one of `dtypes` and lies on the device of `beside`.
pub(crate) fn typed(op: &str, name: &str, tensor: &Tensor, dtypes: &[DType], beside: &Tensor) -> Result<()> {
    if !dtypes.contains(&tensor.dtype()) {
        bail!("{op}: {name} must have a type among {dtypes:?}, but has {:?}", tensor.dtype())
    }
    if !tensor.device().same_device(beside.device()) {
        bail!("{op}: {name} is on {:?}, but the other operands are on {:?}", tensor.device(), beside.device())
    }
    Ok(())
}

/// `tensor` is contiguous, with shape `dims` and the type and device of `beside`.
pub(crate) fn like(op: &str, name: &str, tensor: &Tensor, dims: &[usize], beside: &Tensor) -> Result<()> {
    shape(op, name, tensor, dims)?;
    contiguous(op, name, tensor)?;
    typed(op, name, tensor, &[beside.dtype()], beside)
}

/// The device computes in `tensor`'s type.
pub(crate) fn compute_type(op: &str, tensor: &Tensor) -> Result<()> {
    match tensor.dtype() {
        DType::F32 => Ok(()),
        DType::BF16 | DType::F16 if tensor.device().is_cuda() => Ok(()),
        dtype => {
            bail!("{op}: got {dtype:?} on {:?}; use f32 on the CPU, and f32, bf16 or f16 on CUDA", tensor.device())
        }
    }
}

/// The rows and columns of `x`, which `weight` is one row for.
pub(crate) fn with_row(op: &str, x: &Tensor, weight: &Tensor) -> Result<(usize, usize)> {
    compute_type(op, x)?;
    let (tokens, width) = matrix(op, "x", x)?;
    if width == 0 {
        bail!("{op}: rows of no elements have no mean")
    }
    like(op, "weight", weight, &[width], x).map(|()| (tokens, width))
}

/// `out` shares its storage with none of `others`. On the CPU, locking one storage for both would never return.
pub(crate) fn apart<'a>(
    op: &str,
    name: &str,
    out: &Tensor,
    others: impl IntoIterator<Item = &'a Tensor>,
) -> Result<()> {
    let identity = |tensor: &Tensor| std::ptr::from_ref::<Storage>(&tensor.storage_and_layout().0).addr();
    let own = identity(out);
    if others.into_iter().any(|other| identity(other) == own) {
        bail!("{op}: {name} is written in place, so it must not share its storage with another operand")
    }
    Ok(())
}

/// The number of elements from the first of a view to its last, both included.
pub(crate) fn span(tensor: &Tensor) -> usize {
    if tensor.elem_count() == 0 {
        return 0;
    }
    1 + tensor.dims().iter().zip(tensor.stride()).map(|(dim, stride)| (dim - 1) * stride).sum::<usize>()
}

/// `tensor` is contiguous, holds `count` elements of f32, bf16 or f16 and lies on the device of `beside`.
pub(crate) fn flat(op: &str, name: &str, tensor: &Tensor, count: usize, beside: &Tensor) -> Result<()> {
    if tensor.elem_count() != count {
        bail!("{op}: {name} must have {count} elements, but has shape {:?}", tensor.dims())
    }
    contiguous(op, name, tensor)?;
    typed(op, name, tensor, &[DType::F32, DType::BF16, DType::F16], beside)
}

/// `target` is contiguous, with shape `dims`, in f32 or the type of `beside` and on its device.
pub(crate) fn gradient(op: &str, name: &str, target: &Tensor, dims: &[usize], beside: &Tensor) -> Result<()> {
    shape(op, name, target, dims)?;
    contiguous(op, name, target)?;
    typed(op, name, target, &[DType::F32, beside.dtype()], beside)
}
