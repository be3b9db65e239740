//! gpt-oss's activation.

use candle_core::{Result, Tensor, bail};

use crate::{check, cpu, empty, host};

const OP: &str = "clamped_gate";

/// `(up + 1) · gate · sigmoid(alpha · gate)` of each two neighbours `(gate, up)` in a row.
#[derive(Clone, Copy, Debug)]
pub struct ClampedGate {
    /// The sigmoid's steepness.
    pub alpha: f32,
    /// `gate` is clamped to this from above, and `up` from both sides.
    pub limit: f32,
}

impl ClampedGate {
    /// The result, which is half as wide as `x`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let y = empty((x.dim(0)?, x.dim(1)? / 2), x.dtype(), x.device())?;
        self.run(x, &y, None).map(|()| y)
    }

    /// Like [`activate_backward`](crate::activate_backward), it returns the gradient of `x` and leaves the result in `dy`.
    pub fn backward(&self, x: &Tensor, dy: &Tensor) -> Result<Tensor> {
        let dx = empty(x.shape(), x.dtype(), x.device())?;
        self.run(x, dy, Some(&dx)).map(|()| dx)
    }

    fn run(&self, x: &Tensor, y: &Tensor, dx: Option<&Tensor>) -> Result<()> {
        let _span = crate::profile::op(OP);
        check::compute_type(OP, x)?;
        let (tokens, width) = check::matrix(OP, "x", x)?;
        if width % 2 == 1 || self.limit.is_nan() || self.limit < 0.0 {
            bail!("{OP}: it needs an even width and a limit of at least 0, not {width} and {}", self.limit)
        }
        check::like(OP, "dy", y, &[tokens, width / 2], x)?;
        check::apart(OP, "dy", y, [x])?;
        #[cfg(feature = "cuda")]
        if let Some(gpu) = crate::cuda::Gpu::of(x.device())? {
            let count = y.elem_count();
            return gpu.kernel(OP, OP, [x]).over(count, &[x, y, &dx, &self.alpha, &self.limit, &count]);
        }
        let x = host::span::<f32>(x)?;
        let x = x.as_chunks().0;
        if let Some(dx) = dx {
            let dy = &*host::span::<f32>(y)?;
            let slopes = |at: usize| self.evaluate(x[at]).1.map(|slope| slope * dy[at]);
            host::write(dx, |dx| cpu::for_rows(dx, 2, |at, dx| dx.copy_from_slice(&slopes(at))))?;
        }
        host::write(y, |y| cpu::for_rows(y, 1, |at, y| y[0] = self.evaluate(x[at]).0))
    }

    /// The value and its two slopes.
    #[inline(always)]
    fn evaluate(&self, [first, second]: [f32; 2]) -> (f32, [f32; 2]) {
        let Self { alpha, limit } = *self;
        let (gate, up) = (first.clamp(f32::NEG_INFINITY, limit), second.clamp(-limit, limit) + 1.0);
        let sigmoid = 1.0 / (1.0 + cpu::exp(-alpha * gate));
        let value = gate * sigmoid;
        let of_gate = if first > limit { 0.0 } else { up * (sigmoid + value * (1.0 - sigmoid) * alpha) };
        (up * value, [of_gate, if second.abs() > limit { 0.0 } else { value }])
    }
}
