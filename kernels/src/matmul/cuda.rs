//! Products through cuBLASLt.
//!
//! cuBLAS's matrices are column-major, so it sees each of ours transposed, and computes `outᵀ = bᵀ·aᵀ`.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::c_void;
use std::sync::{Arc, LazyLock};

use candle_core::cuda::cudarc::cublas::sys::cublasOperation_t;
use candle_core::cuda::cudarc::cublaslt::result::{self, CublasError};
use candle_core::cuda::cudarc::cublaslt::sys::{
    self, cublasLtMatmulAlgoConfigAttributes_t as AlgorithmAttribute, cublasLtMatmulDescAttributes_t as DescAttribute,
    cublasLtMatmulPreferenceAttributes_t as Preference,
};
use candle_core::{Context, DType, Result, Tensor};
use parking_lot::Mutex;

use super::split::safe_splits;
use super::{Addend, Operand, Product};
use crate::check::Rows;
use crate::cuda::{Gpu, address, address_or_null};
use crate::empty;

/// The most workspace that a product may take: what NVIDIA recommends for Hopper.
const WORKSPACE_BYTES: usize = 32 << 20;
/// Each new number of tokens brings new plans, so a GPU's are all dropped when it has this many.
const MAX_PLANS: usize = 4096;

type Status<T> = std::result::Result<T, CublasError>;

/// All that the choice of an algorithm depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Key {
    product: Product,
    input: DType,
    output: DType,
    /// Of cuBLAS's A, B, C and D, in bytes.
    alignments: [u32; 4],
}

/// An object of cuBLASLt's, with the function that destroys it.
struct Owned<T>(*mut T, unsafe fn(*mut T) -> Status<()>);

// SAFETY: cuBLASLt's handles may be shared between threads, and descriptors are only read once they are set up.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object is live and has no other owner. Nothing could be done about a failure.
        let _ = unsafe { (self.1)(self.0) };
    }
}

struct Plan {
    handle: Arc<Owned<sys::cublasLtContext>>,
    operation: Owned<sys::cublasLtMatmulDescOpaque_t>,
    /// Of cuBLAS's A, B and D. C is laid out as D.
    layouts: [Owned<sys::cublasLtMatrixLayoutOpaque_t>; 3],
    choice: sys::cublasLtMatmulHeuristicResult_t,
}

struct Planner {
    handle: Arc<Owned<sys::cublasLtContext>>,
    plans: HashMap<Key, Arc<Plan>>,
}

/// By the GPU's ordinal.
static PLANNERS: LazyLock<Mutex<HashMap<usize, Planner>>> = LazyLock::new(Mutex::default);

pub(super) fn multiply(
    gpu: &Gpu,
    product: Product,
    alpha: f32,
    a: &Tensor,
    b: &Tensor,
    addend: Option<Addend>,
    out: &Tensor,
) -> Result<()> {
    let summand = if let Some(Addend::Residual(residual)) = addend { residual } else { out };
    let at = [address(b)?, address(a)?, address(summand)?, address(out)?];
    // Alignments between 16 and 256 bytes count as 16, to keep the plans few.
    let alignments =
        at.map(|address| if address.is_multiple_of(256) { 256 } else { 1 << address.trailing_zeros().min(4) });
    let key = Key { product, input: a.dtype(), output: out.dtype(), alignments };
    let plan = plan(gpu, key).with_context(|| format!("cuBLASLt has no algorithm for {key:?}"))?;

    // The workspace comes from the pool and returns to it in the stream's order, so no two streams share one.
    let workspace_bytes = plan.choice.workspaceSize;
    let workspace = (workspace_bytes > 0).then(|| empty(workspace_bytes, DType::U8, a.device())).transpose()?;
    let workspace_at = address_or_null(workspace.as_ref())?;
    let beta = f32::from(addend.is_some());
    let [first, second, result] = &plan.layouts;
    // SAFETY: the layouts describe checked views at these addresses, of which the output overlaps neither factor, and
    // the algorithm was chosen for these layouts, alignments and this much workspace.
    unsafe {
        result::matmul(
            plan.handle.0,
            plan.operation.0,
            (&raw const alpha).cast(),
            (&raw const beta).cast(),
            at[0] as *const c_void,
            first.0,
            at[1] as *const c_void,
            second.0,
            at[2] as *const c_void,
            result.0,
            at[3] as *mut c_void,
            result.0,
            &plan.choice.algo,
            workspace_at as *mut c_void,
            workspace_bytes,
            gpu.stream.cu_stream().cast(),
        )
    }
    .with_context(|| format!("cuBLASLt failed on {key:?}"))
}

fn plan(gpu: &Gpu, key: Key) -> Status<Arc<Plan>> {
    let mut planners = PLANNERS.lock();
    let planner = match planners.entry(gpu.stream.context().ordinal()) {
        Entry::Occupied(entry) => entry.into_mut(),
        Entry::Vacant(entry) => {
            let handle = Arc::new(Owned(result::create_handle()?, result::destroy_handle));
            entry.insert(Planner { handle, plans: HashMap::new() })
        }
    };
    if let Some(plan) = planner.plans.get(&key) {
        return Ok(plan.clone());
    }
    if planner.plans.len() == MAX_PLANS {
        planner.plans.clear();
    }
    let plan = Arc::new(Plan::new(planner.handle.clone(), key)?);
    planner.plans.insert(key, plan.clone());
    Ok(plan)
}

impl Plan {
    fn new(handle: Arc<Owned<sys::cublasLtContext>>, key: Key) -> Status<Self> {
        let Product { a, b, out } = key.product;
        let (operation, preference) = (operation(b, a)?, preference(key.alignments)?);
        let layouts = [layout(b.rows, key.input)?, layout(a.rows, key.input)?, layout(out, key.output)?];
        let [first, second, result] = layouts.each_ref().map(|layout| layout.0);
        // SAFETY: the handle and all the descriptors are live.
        let choice = unsafe {
            result::get_matmul_algo_heuristic(handle.0, operation.0, first, second, result, result, preference.0)
        }?;
        let mut plan = Self { handle, operation, layouts, choice };
        plan.sum_all_terms(if a.transposed { a.rows.count } else { a.rows.width })?;
        Ok(plan)
    }

    /// Lowers the number of splits where the chosen one would leave terms out (see [`super::split`]).
    fn sum_all_terms(&mut self, terms: usize) -> Status<()> {
        let mut algorithm = self.choice.algo;
        let read = |attribute| {
            let (mut value, mut written) = (0i32, 0);
            let (place, size) = ((&raw mut value).cast(), size_of::<i32>());
            // SAFETY: the algorithm came from cuBLASLt, and both attributes that are read are i32s.
            unsafe { sys::cublasLtMatmulAlgoConfigGetAttribute(&algorithm, attribute, place, size, &mut written) }
                .result()
                .map(|()| value)
        };
        let chosen = read(AlgorithmAttribute::CUBLASLT_ALGO_CONFIG_SPLITK_NUM)?;
        let splits = safe_splits(read(AlgorithmAttribute::CUBLASLT_ALGO_CONFIG_ID)?, chosen, terms);
        if splits == chosen {
            return Ok(());
        }
        let mut write = |attribute, value: i32| {
            let (place, size) = ((&raw const value).cast(), size_of::<i32>());
            // SAFETY: the algorithm came from cuBLASLt, and both attributes that are written have four bytes.
            unsafe { sys::cublasLtMatmulAlgoConfigSetAttribute(&mut algorithm, attribute, place, size) }.result()
        };
        write(AlgorithmAttribute::CUBLASLT_ALGO_CONFIG_SPLITK_NUM, splits)?;
        if splits == 1 {
            let unsplit = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_NONE as i32;
            write(AlgorithmAttribute::CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME, unsplit)?;
        }
        let (handle, operation, [first, second, result]) =
            (self.handle.0, self.operation.0, self.layouts.each_ref().map(|layout| layout.0));
        // SAFETY: the handle and all the descriptors are live. The call writes the workspace that is needed now.
        unsafe {
            sys::cublasLtMatmulAlgoCheck(handle, operation, first, second, result, result, &algorithm, &mut self.choice)
        }
        .result()?;
        self.choice.algo = algorithm;
        Ok(())
    }
}

fn layout(rows: Rows, dtype: DType) -> Status<Owned<sys::cublasLtMatrixLayoutOpaque_t>> {
    let dtype = match dtype {
        DType::BF16 => sys::cudaDataType::CUDA_R_16BF,
        DType::F16 => sys::cudaDataType::CUDA_R_16F,
        _ => sys::cudaDataType::CUDA_R_32F,
    };
    let layout = result::create_matrix_layout(dtype, rows.width as u64, rows.count as u64, rows.stride as i64)?;
    Ok(Owned(layout, result::destroy_matrix_layout))
}

/// Sums in true f32: this compute type does not round f32 operands to TF32.
fn operation(first: Operand, second: Operand) -> Status<Owned<sys::cublasLtMatmulDescOpaque_t>> {
    let operation =
        result::create_matmul_desc(sys::cublasComputeType_t::CUBLAS_COMPUTE_32F, sys::cudaDataType::CUDA_R_32F)?;
    let operation = Owned(operation, result::destroy_matmul_desc);
    for (attribute, operand) in
        [(DescAttribute::CUBLASLT_MATMUL_DESC_TRANSA, first), (DescAttribute::CUBLASLT_MATMUL_DESC_TRANSB, second)]
    {
        let value =
            if operand.transposed { cublasOperation_t::CUBLAS_OP_T } else { cublasOperation_t::CUBLAS_OP_N } as i32;
        // SAFETY: the descriptor is live, and the size is that of the value.
        unsafe {
            result::set_matmul_desc_attribute(operation.0, attribute, (&raw const value).cast(), size_of_val(&value))
        }?;
    }
    Ok(operation)
}

fn preference([a, b, c, d]: [u32; 4]) -> Status<Owned<sys::cublasLtMatmulPreferenceOpaque_t>> {
    let preference = Owned(result::create_matmul_pref()?, result::destroy_matmul_pref);
    let set = |attribute, value: &[u8]| {
        // SAFETY: the descriptor is live, and the size is that of the value.
        unsafe { result::set_matmul_pref_attribute(preference.0, attribute, value.as_ptr().cast(), value.len()) }
    };
    // The other schemes round the parts of a split sum to the output's type.
    let reduction = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
    set(Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, bytemuck::bytes_of(&(WORKSPACE_BYTES as u64)))?;
    for (attribute, value) in [
        (Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, reduction),
        (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, a),
        (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, b),
        (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, c),
        (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, d),
    ] {
        set(attribute, bytemuck::bytes_of(&value))?;
    }
    Ok(preference)
}
