//! Safe access to the elements of a CPU tensor.
//!
//! Access locks the tensor's whole storage: inside [`write()`], no view of that storage may be used.

use std::any::Any;
use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::Range;

use candle_core::{CpuStorage, Error, InplaceOp1, Layout, Result, Storage, Tensor, WithDType};
use parking_lot::{MappedRwLockReadGuard, RwLockReadGuard};

use crate::check;

/// Calls `f` with the elements of a contiguous CPU tensor.
pub fn read<T: WithDType, R>(tensor: &Tensor, f: impl FnOnce(&[T]) -> R) -> Result<R> {
    check::contiguous("host::read", "the tensor", tensor)?;
    Ok(f(&span(tensor)?))
}

/// Calls `f` with the elements of a contiguous CPU tensor, to change them in place.
pub fn write<T: WithDType, R>(tensor: &Tensor, f: impl FnOnce(&mut [T]) -> R) -> Result<R> {
    check::contiguous("host::write", "the tensor", tensor)?;
    write_span(tensor, f)
}

/// The memory from the first element of any view to its last. Row `r` of a row view starts at `r * stride`.
pub(crate) fn span<T: WithDType>(tensor: &Tensor) -> Result<MappedRwLockReadGuard<'_, [T]>> {
    RwLockReadGuard::try_map(tensor.storage_and_layout().0, |storage| match storage {
        Storage::Cpu(storage) => T::cpu_storage_as_slice(storage).ok()?.get(range(tensor)),
        _ => None,
    })
    .map_err(|_| inaccessible::<T>(tensor))
}

/// Like [`span`], to change the elements in place.
pub(crate) fn write_span<T: WithDType, R>(tensor: &Tensor, f: impl FnOnce(&mut [T]) -> R) -> Result<R> {
    if !tensor.device().is_cpu() || tensor.dtype() != T::DTYPE {
        return Err(inaccessible::<T>(tensor));
    }
    if tensor.elem_count() == 0 {
        return Ok(f(&mut []));
    }
    let mut result = None;
    let visit = |elements: &mut Vec<T>| result = elements.get_mut(range(tensor)).map(f);
    tensor.inplace_op1(&Visit(Cell::new(Some(visit)), PhantomData))?;
    result.ok_or_else(|| inaccessible::<T>(tensor))
}

fn range(tensor: &Tensor) -> Range<usize> {
    match check::span(tensor) {
        0 => 0..0,
        len => tensor.layout().start_offset()..tensor.layout().start_offset() + len,
    }
}

fn inaccessible<T: WithDType>(tensor: &Tensor) -> Error {
    Error::msg(format!(
        "expected {:?} elements in host memory, but {tensor:?} has another type, is on another device or is released",
        T::DTYPE
    ))
    .bt()
}

/// An in-place op is the only way that candle offers to a storage's write lock.
struct Visit<T, F>(Cell<Option<F>>, PhantomData<T>);

impl<T: WithDType, F: FnOnce(&mut Vec<T>)> InplaceOp1 for Visit<T, F> {
    fn name(&self) -> &'static str {
        "host::write"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> Result<()> {
        let elements: &mut dyn Any = match storage {
            CpuStorage::U8(elements) => elements,
            CpuStorage::U32(elements) => elements,
            CpuStorage::I16(elements) => elements,
            CpuStorage::I32(elements) => elements,
            CpuStorage::I64(elements) => elements,
            CpuStorage::BF16(elements) => elements,
            CpuStorage::F16(elements) => elements,
            CpuStorage::F32(elements) => elements,
            CpuStorage::F64(elements) => elements,
            CpuStorage::F8E4M3(elements) => elements,
            _ => return Ok(()),
        };
        if let (Some(elements), Some(visit)) = (elements.downcast_mut(), self.0.take()) {
            visit(elements);
        }
        Ok(())
    }
}
