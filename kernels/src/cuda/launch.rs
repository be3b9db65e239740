//! Loading and launching this crate's kernels.
//!
//! # The launch contract
//!
//! [`Kernel::launch`] is private to the crate and not marked `unsafe`, so that each op need not be. Its callers pass
//! arguments of the types that the kernel declares, and tensors whose shapes, types and device have passed
//! [`crate::check`]. A tensor may be dropped once the launch is queued, because it is freed in the stream's order.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::{Arc, LazyLock};

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::sys::{CUdevice_attribute, CUfunction_attribute};
use candle_core::cuda::cudarc::driver::{CudaContext, CudaFunction, CudaModule, CudaStream, result};
use candle_core::cuda::cudarc::nvrtc::Ptx;
use candle_core::{Context, Device, Result, Tensor};
use parking_lot::Mutex;

/// What each file of `cuda/` compiles to, by its name.
static FATBINS: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/fatbins.rs"));

/// A kernel's parameter: a tensor's address, or else the value's own bytes, as of a `#[repr(C)]` struct. `usize` is the
/// kernel's `size_t`.
pub(crate) trait Argument {
    fn address(&self) -> Result<Option<u64>> {
        Ok(None)
    }
}

impl Argument for Tensor {
    fn address(&self) -> Result<Option<u64>> {
        super::address(self).map(Some)
    }
}

impl Argument for Option<&Tensor> {
    fn address(&self) -> Result<Option<u64>> {
        super::address_or_null(*self).map(Some)
    }
}

impl Argument for bool {}
impl Argument for i32 {}
impl Argument for u32 {}
impl Argument for i64 {}
impl Argument for u64 {}
impl Argument for usize {}
impl Argument for f32 {}
impl Argument for f64 {}

/// The elements that a thread takes at once where alignment allows: 16 bytes of bf16.
pub(crate) const PACK: usize = 8;

/// The size of a launch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grid {
    pub blocks: [usize; 3],
    pub threads: usize,
    /// Dynamic shared memory. Beyond 48 KB, the launch asks for it.
    pub shared_bytes: usize,
}

impl Grid {
    pub fn new(blocks: usize, threads: usize) -> Self {
        Self { blocks: [blocks, 1, 1], threads, shared_bytes: 0 }
    }

    /// A thread for each [`PACK`] elements, as the loops of `cuda/common.cuh` want.
    pub fn of_packs(elements: usize) -> Self {
        const THREADS: usize = 256;
        Self::new(elements.div_ceil(PACK * THREADS), THREADS)
    }
}

/// A CUDA device, ready to launch on its stream.
pub(crate) struct Gpu {
    pub stream: Arc<CudaStream>,
    chip: Arc<Chip>,
}

/// What all devices on one GPU share: they use its primary context, so one copy of each module serves them.
struct Chip {
    capability: (i32, i32),
    multiprocessors: usize,
    loaded: Mutex<HashMap<&'static str, Loaded>>,
}

struct Loaded {
    module: Arc<CudaModule>,
    /// Each with the dynamic shared memory that it has been granted.
    functions: HashMap<String, (CudaFunction, usize)>,
}

static CHIPS: LazyLock<Mutex<HashMap<usize, Arc<Chip>>>> = LazyLock::new(Mutex::default);

static PORTABLE_EVERYWHERE: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("CANDLE_ZERO_PORTABLE_KERNELS").is_some_and(|value| value == "1"));

thread_local! {
    static PORTABLE_HERE: Cell<bool> = const { Cell::new(false) };
}

/// Runs `f` with the compute-capability-8.0 form of every kernel that this thread launches.
pub fn with_portable_kernels<R>(f: impl FnOnce() -> R) -> R {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            PORTABLE_HERE.set(self.0);
        }
    }
    let _restore = Restore(PORTABLE_HERE.replace(true));
    f()
}

impl Chip {
    fn new(context: &CudaContext) -> Result<Self> {
        let capability = context.compute_capability().w()?;
        crate::compatibility::check_kernels_run(context.ordinal(), capability, candle_core::cuda::kernels::FILL.ptx())?;
        let multiprocessors = context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT).w()?;
        Ok(Self { capability, multiprocessors: multiprocessors as usize, loaded: Mutex::default() })
    }
}

impl Gpu {
    /// `None` unless `device` is a CUDA device.
    pub fn of(device: &Device) -> Result<Option<Self>> {
        let Device::Cuda(device) = device else { return Ok(None) };
        let stream = device.cuda_stream();
        let context = stream.context();
        context.bind_to_thread().w()?;
        let mut chips = CHIPS.lock();
        let chip = match chips.get(&context.ordinal()) {
            Some(chip) => chip.clone(),
            None => chips.entry(context.ordinal()).or_insert(Arc::new(Chip::new(context)?)).clone(),
        };
        Ok(Some(Self { stream, chip }))
    }

    /// The compute capability to choose a kernel's form by: 8.0 while portable kernels are forced. A `*_sm90.cu` file
    /// runs on `(9, 0)` alone.
    pub fn capability(&self) -> (i32, i32) {
        if *PORTABLE_EVERYWHERE || PORTABLE_HERE.get() { (8, 0) } else { self.chip.capability }
    }

    pub fn multiprocessors(&self) -> usize {
        self.chip.multiprocessors
    }

    /// The `extern "C"` kernel of `cuda/FILE.cu` for the types of these tensors, such as `store_bf16_f32`.
    pub fn kernel<const N: usize>(&self, file: &'static str, stem: &str, typed: [&Tensor; N]) -> Kernel<'_> {
        let name = typed.iter().fold(stem.to_owned(), |name, tensor| name + "_" + tensor.dtype().as_str());
        Kernel { gpu: self, file, name }
    }
}

pub(crate) struct Kernel<'a> {
    gpu: &'a Gpu,
    file: &'static str,
    name: String,
}

impl Kernel<'_> {
    /// Launches it with a thread for each pack of so many elements.
    pub fn over(&self, elements: usize, arguments: &[&dyn Argument]) -> Result<()> {
        self.launch(Grid::of_packs(elements), arguments)
    }

    /// Queues it, under the launch contract. An empty grid launches nothing.
    pub fn launch(&self, grid: Grid, arguments: &[&dyn Argument]) -> Result<()> {
        if grid.blocks.contains(&0) {
            return Ok(());
        }
        let failed = || format!("launching kernel {} with {grid:?}", self.name);
        let [x, y, z] = grid.blocks.map(|count| u32::try_from(count).unwrap_or(u32::MAX));
        let function = self.function(grid.shared_bytes).with_context(failed)?;
        let addresses = arguments.iter().map(|argument| argument.address()).collect::<Result<Vec<_>>>()?;
        let values = addresses.iter().zip(arguments).map(|(at, &own)| at.as_ref().map_or(own, |at| at as _));
        let mut pointers: Vec<_> = values.map(|value| std::ptr::from_ref(value).cast::<c_void>().cast_mut()).collect();
        let (block, shared, stream) =
            ((grid.threads as u32, 1, 1), grid.shared_bytes as u32, self.gpu.stream.cu_stream());
        // SAFETY: the function belongs to the context that `Gpu::of` bound, the driver copies the arguments before it
        // returns, and the launch contract covers what the kernel does with them.
        unsafe { result::launch_kernel(function.cu_function(), (x, y, z), block, shared, stream, &mut pointers) }
            .w()
            .with_context(failed)
    }

    fn function(&self, shared_bytes: usize) -> Result<CudaFunction> {
        let (mut modules, name) = (self.gpu.chip.loaded.lock(), self.name.as_str());
        let loaded = match modules.get_mut(self.file) {
            Some(loaded) => loaded,
            None => {
                let (_, fatbin) = FATBINS.iter().find(|(file, _)| *file == self.file).context("no such file")?;
                let module = self.gpu.stream.context().load_module(Ptx::from_binary(fatbin.to_vec())).w()?;
                modules.entry(self.file).or_insert(Loaded { module, functions: HashMap::new() })
            }
        };
        let (function, granted) = match loaded.functions.get_mut(name) {
            Some(entry) => entry,
            None => loaded.functions.entry(name.into()).or_insert((loaded.module.load_function(name).w()?, 0)),
        };
        if shared_bytes > *granted {
            let attribute = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            function.set_attribute(attribute, shared_bytes as i32).w()?;
            *granted = shared_bytes;
        }
        Ok(function.clone())
    }
}
