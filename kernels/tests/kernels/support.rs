//! Seeded inputs, awkward views and comparisons.

use candle_core::{DType, Device, Result, Shape, Tensor, Var};
use candle_zero_kernels::Target;

/// A device and a compute type to test.
#[derive(Clone, Debug)]
pub struct Backend {
    pub device: Device,
    pub dtype: DType,
}

/// The CPU in f32, and with the `cuda` feature the first GPU in f32, bf16 and f16.
pub fn backends() -> Result<Vec<Backend>> {
    let cpu = Backend { device: Device::Cpu, dtype: DType::F32 };
    #[cfg(feature = "cuda")]
    {
        let gpu = candle_zero_kernels::cuda::open(0)?;
        let on_gpu = [DType::F32, DType::BF16, DType::F16].map(|dtype| Backend { device: gpu.clone(), dtype });
        Ok([cpu].into_iter().chain(on_gpu).collect())
    }
    #[cfg(not(feature = "cuda"))]
    Ok(vec![cpu])
}

impl Backend {
    /// The same device in f32.
    pub fn f32(&self) -> Self {
        Self { device: self.device.clone(), dtype: DType::F32 }
    }

    /// `tensor` on this device and in this type. It is converted on the CPU, so that no kernel of candle's is needed.
    pub fn place(&self, tensor: &Tensor) -> Result<Tensor> {
        tensor.to_dtype(self.dtype)?.contiguous()?.to_device(&self.device)
    }

    /// Like [`Self::place`], as a contiguous view that starts `offset` elements into a buffer of NaNs.
    pub fn place_at(&self, tensor: &Tensor, offset: usize) -> Result<Tensor> {
        let values = tensor.flatten_all()?.to_vec1::<f32>()?;
        let buffer = [vec![f32::NAN; offset], values, vec![f32::NAN; 8]].concat();
        let buffer = self.place(&Tensor::new(buffer, &Device::Cpu)?)?;
        buffer.narrow(0, offset, tensor.elem_count())?.reshape(tensor.shape())
    }

    /// Seeded values that are uniform in [-1, 1).
    pub fn random(&self, shape: impl Into<Shape>, seed: u64) -> Result<Tensor> {
        self.place(&random(shape, seed)?)
    }

    /// NaNs, to show that an output is wholly overwritten and never read.
    pub fn poisoned(&self, shape: impl Into<Shape>) -> Result<Tensor> {
        let shape = shape.into();
        self.place(&Tensor::from_vec(vec![f32::NAN; shape.elem_count()], shape, &Device::Cpu)?)
    }

    /// The norm-relative error to allow an op that rounds once to this type: bf16 rounds to within 2⁻⁸, f16 2⁻¹¹.
    pub fn tolerance(&self) -> f64 {
        match self.dtype {
            DType::BF16 => 4e-3,
            DType::F16 => 5e-4,
            _ => 3e-6,
        }
    }
}

/// Seeded f32 values on the CPU that are uniform in [-1, 1).
pub fn random(shape: impl Into<Shape>, seed: u64) -> Result<Tensor> {
    let shape = shape.into();
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ 0x2545_f491_4f6c_dd1d;
    let mut next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    Tensor::from_vec((0..shape.elem_count()).map(|_| next()).collect(), shape, &Device::Cpu)
}

/// A contiguous f32 copy on the CPU, where the twins run.
pub fn on_host(tensor: &Tensor) -> Result<Tensor> {
    if tensor.elem_count() == 0 {
        return Tensor::zeros(tensor.shape(), DType::F32, &Device::Cpu);
    }
    tensor.to_device(&Device::Cpu)?.force_contiguous()?.to_dtype(DType::F32)
}

/// [`on_host`] as a variable, for autograd through a twin.
pub fn tracked(tensor: &Tensor) -> Result<Var> {
    Var::from_tensor(&on_host(tensor)?)
}

/// Panics unless the shapes agree and ‖actual − expected‖ ≤ `tolerance` ‖expected‖. A NaN never passes.
#[track_caller]
pub fn assert_close(what: &str, actual: &Tensor, expected: &Tensor, tolerance: f64) -> Result<()> {
    assert_eq!(actual.dims(), expected.dims(), "{what}: shapes");
    let (mut error, mut norm) = (0.0, 0.0);
    for (actual, expected) in values(actual)?.into_iter().zip(values(expected)?) {
        error += (f64::from(actual) - f64::from(expected)).powi(2);
        norm += f64::from(expected).powi(2);
    }
    let (error, norm) = (error.sqrt(), norm.sqrt());
    assert!(error <= tolerance * norm, "{what}: error {error:.3e} is over {tolerance:.0e} of the norm {norm:.3e}");
    Ok(())
}

/// The elements, in f32.
pub fn values(tensor: &Tensor) -> Result<Vec<f32>> {
    on_host(tensor)?.flatten_all()?.to_vec1()
}

/// Autograd's gradients of `inputs`, given the gradient `dy` of `y`.
pub fn gradients<const N: usize>(y: &Tensor, dy: &Tensor, inputs: [&Var; N]) -> Result<[Tensor; N]> {
    let grads = (y * on_host(dy)?)?.sum_all()?.backward()?;
    Ok(inputs.map(|input| grads.get(input).expect("the twin reaches each input").clone()))
}

/// An output in the middle of a flat buffer: NaNs if it is to be overwritten, and random values if it is added to.
pub struct Output {
    pub target: Target,
    buffer: Tensor,
    offset: usize,
    before: Tensor,
}

impl Output {
    pub fn new(backend: &Backend, shape: impl Into<Shape>, offset: usize, accumulate: bool) -> Result<Self> {
        let shape = shape.into();
        let count = shape.elem_count();
        let inside = if accumulate { values(&random(count, 99)?)? } else { vec![f32::NAN; count] };
        let buffer =
            backend.place(&Tensor::new([vec![GUARD; offset], inside, vec![GUARD; 16]].concat(), &Device::Cpu)?)?;
        let tensor = buffer.narrow(0, offset, count)?.reshape(&shape)?;
        let before = if accumulate { on_host(&tensor)? } else { Tensor::zeros(shape, DType::F32, &Device::Cpu)? };
        Ok(Self { target: Target { tensor, accumulate }, buffer, offset, before })
    }

    /// Panics unless `expected` was stored or added, and the rest of the buffer is as it was.
    #[track_caller]
    pub fn assert_got(&self, what: &str, expected: &Tensor, tolerance: f64) -> Result<()> {
        let buffer = values(&self.buffer)?;
        let mut around = buffer[..self.offset].iter().chain(&buffer[self.offset + expected.elem_count()..]);
        assert!(around.all(|&value| value == GUARD), "{what}: wrote outside its view");
        assert_close(what, &self.target.tensor, &(&self.before + expected)?, tolerance)
    }
}

const GUARD: f32 = 7.0;

/// Panics unless `result` is an error that mentions `words`.
#[track_caller]
pub fn assert_refused<T>(result: Result<T>, words: &str) {
    let message = result.err().expect("an error").to_string();
    assert!(message.contains(words), "{message:?} does not mention {words:?}");
}

/// The result of `run` with each form of the kernels that this backend has.
pub fn in_each_form<R>(backend: &Backend, run: impl Fn() -> Result<R>) -> Result<Vec<(&'static str, R)>> {
    match (&backend.device, backend.dtype) {
        #[cfg(feature = "cuda")]
        (Device::Cuda(_), DType::BF16 | DType::F16) => {
            Ok(vec![("default", run()?), ("portable", candle_zero_kernels::cuda::with_portable_kernels(run)?)])
        }
        _ => Ok(vec![("default", run()?)]),
    }
}

/// A copy of `values` on the backend, as the middle columns of a matrix of NaNs.
pub fn among_columns(backend: &Backend, values: &Tensor, margin: usize) -> Result<Tensor> {
    let nans = Tensor::full(f32::NAN, (values.dim(0)?, margin), &Device::Cpu)?.contiguous()?;
    backend.place(&Tensor::cat(&[&nans, &on_host(values)?, &nans], 1)?)?.narrow(1, margin, values.dim(1)?)
}
