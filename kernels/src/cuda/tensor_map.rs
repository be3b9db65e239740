//! Descriptions of operands for Hopper's tensor copy engine.
#![allow(unsafe_code)]

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::sys::{
    CUtensorMap, CUtensorMapDataType, CUtensorMapFloatOOBfill, CUtensorMapInterleave, CUtensorMapL2promotion,
    CUtensorMapSwizzle, cuTensorMapEncodeTiled,
};
use candle_core::{DType, Result};

/// `TensorMap` of `cuda/hopper.cuh`. Making one is arithmetic on the host: nothing is planned or allocated.
#[derive(Clone, Copy)]
#[repr(C, align(128))]
pub(crate) struct TensorMap(CUtensorMap);

impl TensorMap {
    /// Stands for an operand that the pass does not read.
    pub const UNUSED: Self = Self(CUtensorMap { opaque: [0; 16] });

    /// Describes 16-bit `columns` at `address`, along two more axes that each have a length and a stride. A copy takes
    /// 64 columns, and `at_once` along those axes.
    pub fn new(address: u64, columns: usize, axes: [(usize, usize); 2], at_once: [u32; 2]) -> Result<Self> {
        // A copy needs only the size, and fills with zero bits, so this serves f16 too.
        Self::of_type(DType::BF16, address, columns, axes, at_once)
    }

    /// The same for bf16 or f32, of which a copy takes 128 bytes.
    pub fn of_type(
        dtype: DType,
        address: u64,
        columns: usize,
        axes: [(usize, usize); 2],
        at_once: [u32; 2],
    ) -> Result<Self> {
        let (size, kind) = match dtype {
            DType::F32 => (4, CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT32),
            _ => (2, CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16),
        };
        let dims = [columns, axes[0].0, axes[1].0].map(|dim| dim as u64);
        let byte_strides = axes.map(|(_, stride)| u64::from(size) * stride as u64);
        let mut map = Self::UNUSED;
        // SAFETY: the arrays have the lengths that three axes call for, and the driver does not read `address`.
        unsafe {
            cuTensorMapEncodeTiled(
                &raw mut map.0,
                kind,
                3,
                address as *mut _,
                dims.as_ptr(),
                byte_strides.as_ptr(),
                [128 / size, at_once[0], at_once[1]].as_ptr(),
                [1, 1, 1].as_ptr(),
                CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        }
        .result()
        .w()?;
        Ok(map)
    }
}
