//! The gated delta rule: a linear attention whose state forgets, and whose keys overwrite what they had stored.
//!
//! For each value head, with a state `S` of `[key width, value width]` that starts each sample at zero:
//!
//! ```text
//! decay = exp(-exp(log_rate) softplus(step + step_bias))      strength = sigmoid(logit)
//! S     = decay S
//! S     = S + k strength (v - Sᵀ k)ᵀ
//! out   = Sᵀ q
//! ```

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
pub(crate) mod twin;

use candle_core::{DType, Result, Tensor, bail};

use crate::sum_rows::sum_rows;
use crate::{Qkv, Runs, Target, check, empty};

const OP: &str = "delta_rule";

// Of `cuda/delta_mma.cu`: a chunk's tokens, the widest head, and the 16-bit elements of `Prepared` and of `Walked`.
const CHUNK: usize = 64;
const WIDEST: usize = 128;
const PREPARED: usize = 2 * CHUNK * CHUNK + 8 * CHUNK;
const WALKED: usize = (WIDEST + CHUNK) * WIDEST;

/// The operands.
#[derive(Clone, Copy, Debug)]
pub struct DeltaRule<'a> {
    /// Queries and keys have `key_heads` heads, each of which serves equally many adjacent value heads.
    pub qkv: &'a Qkv,
    /// See `qkv`.
    pub key_heads: usize,
    /// `[tokens, 2 * value heads]`: each head's `logit`, and then each one's `step`.
    pub gates: &'a Tensor,
    /// f32 `[value heads]`.
    pub log_rate: &'a Tensor,
    /// f32 `[value heads]`.
    pub step_bias: &'a Tensor,
    /// How the tokens divide into samples.
    pub runs: &'a Runs,
}

/// What a forward keeps for its backward.
pub struct DeltaSaved {
    gates: Gates,
    /// If it ran on tensor cores.
    #[cfg(feature = "cuda")]
    chunks: Option<cuda::Chunks>,
}

/// f32 `[tokens, value heads]`, or the gradients of the logarithms of the strengths and of the decays.
struct Gates {
    strengths: Tensor,
    log_decays: Tensor,
}

#[derive(Clone, Copy)]
struct Sizes {
    samples: usize,
    tokens: usize,
    heads: usize,
    group: usize,
    key_dim: usize,
    value_dim: usize,
}

/// The state before a forward, and where the one after it goes.
type States<'a> = [Option<&'a Tensor>; 2];

impl DeltaRule<'_> {
    /// The widest key that `cuda/delta_general.cu` takes.
    pub const MAX_KEY_DIM: usize = 256;

    /// For the planner: the 16-bit elements that a forward on tensor cores keeps of so many tokens in so many samples,
    /// and those that its backward needs besides.
    pub fn elements(tokens: u64, samples: u64, heads: u64, on_gpu: bool) -> [u64; 2] {
        let chunks = u64::from(on_gpu) * heads * (tokens / CHUNK as u64 + samples);
        [PREPARED + WALKED, WALKED].map(|each| chunks * each as u64)
    }

    /// The output, in the shape of the values.
    pub fn forward(&self) -> Result<(Tensor, DeltaSaved)> {
        self.run([None; 2])
    }

    /// For generation: the output of tokens that follow `state`, which is f32 `[samples, value heads, value width, key
    /// width]`, and the state after them.
    pub fn go_on_from(&self, state: Option<&Tensor>) -> Result<(Tensor, Tensor)> {
        let Sizes { samples, heads, key_dim, value_dim, .. } = self.check()?;
        let after = empty((samples, heads, value_dim, key_dim), DType::F32, self.gates.device())?;
        state.map_or(Ok(()), |state| check::like(OP, "the state", state, after.dims(), &after))?;
        Ok((self.run([state, Some(&after)])?.0, after))
    }

    fn run(&self, states: States) -> Result<(Tensor, DeltaSaved)> {
        let _span = crate::profile::op(OP);
        let sizes = self.check()?;
        let gates = Gates::empty(sizes, self.gates)?;
        self.convert_gates(&gates, None)?;
        #[cfg(feature = "cuda")]
        if let Some(gpu) = crate::cuda::Gpu::of(self.gates.device())? {
            let (out, chunks) = cuda::forward(&gpu, self, sizes, &gates, states)?;
            return Ok((out, DeltaSaved { gates, chunks }));
        }
        let out = cpu::forward(self, sizes, &gates, states)?;
        Ok((
            out,
            DeltaSaved {
                gates,
                #[cfg(feature = "cuda")]
                chunks: None,
            },
        ))
    }

    /// Overwrites `grads`, and returns the gradient of `gates`. `targets` take those of `log_rate` and `step_bias`.
    pub fn backward(
        &self,
        saved: &DeltaSaved,
        d_out: &Tensor,
        grads: &Qkv,
        targets: [Option<&Target>; 2],
    ) -> Result<Tensor> {
        let _span = crate::profile::op("delta_rule_backward");
        let (sizes, Qkv { q, k, v }) = (self.check()?, self.qkv);
        check::shape(OP, "what the forward saved", &saved.gates.strengths, &[sizes.tokens, sizes.heads])?;
        for (given, like) in [(d_out, v), (&grads.q, q), (&grads.k, k), (&grads.v, v)] {
            check::shape(OP, "a gradient", given, like.dims())?;
            check::typed(OP, "a gradient", given, &[like.dtype()], like)?;
        }
        [&grads.q, &grads.k, &grads.v]
            .into_iter()
            .try_for_each(|grad| check::apart(OP, "a gradient", grad, [q, k, v, d_out]))?;
        targets
            .iter()
            .flatten()
            .try_for_each(|own| check::flat(OP, "a vector's gradient", &own.tensor, sizes.heads, q))?;
        let for_each_head = |grad: &Tensor| match sizes.group {
            1 => Ok(grad.clone()),
            _ => empty((sizes.tokens, sizes.heads * sizes.key_dim), q.dtype(), q.device()),
        };
        let own = Qkv { q: for_each_head(&grads.q)?, k: for_each_head(&grads.k)?, v: grads.v.clone() };
        let d_gates = self.through_states(sizes, saved, d_out, &own)?;
        if sizes.group > 1 {
            sum_groups(sizes, &own.q, &grads.q)?;
            sum_groups(sizes, &own.k, &grads.k)?;
        }
        let dx = empty(self.gates.shape(), q.dtype(), q.device())?;
        self.convert_gates(&d_gates, Some(&dx))?;
        let mut sums = [&d_gates.log_decays, &d_gates.strengths].into_iter().zip(targets);
        sums.try_for_each(|(terms, target)| target.map_or(Ok(()), |target| sum_rows(terms, target))).map(|()| dx)
    }

    /// `grads` has queries and keys for each value head.
    fn through_states(&self, sizes: Sizes, saved: &DeltaSaved, d_out: &Tensor, grads: &Qkv) -> Result<Gates> {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = crate::cuda::Gpu::of(d_out.device())? {
            return cuda::backward(&gpu, self, sizes, saved, d_out, grads);
        }
        cpu::backward(self, sizes, &saved.gates, d_out, grads)
    }

    /// Writes `gates`. With `dx`, they hold gradients instead, and take the terms of those of `step_bias` and `log_rate`.
    fn convert_gates(&self, gates: &Gates, dx: Option<&Tensor>) -> Result<()> {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = crate::cuda::Gpu::of(self.gates.device())? {
            let ((tokens, heads), Self { gates: x, log_rate, step_bias, .. }) = (gates.strengths.dims2()?, *self);
            return gpu.kernel("delta_general", "gates", [x]).launch(
                crate::cuda::Grid::new((tokens * heads).div_ceil(256), 256),
                &[x, log_rate, step_bias, &gates.strengths, &gates.log_decays, &dx, &tokens, &heads],
            );
        }
        cpu::convert_gates(self, gates, dx)
    }

    fn check(&self) -> Result<Sizes> {
        let (Qkv { q, k, v }, key_heads, heads) = (self.qkv, self.key_heads, self.log_rate.elem_count());
        check::compute_type(OP, q)?;
        let (samples, (tokens, key_width), value_width) = (self.runs.check(OP, "q", q)?, q.dims2()?, v.dim(1)?);
        let divides = |part: usize, whole: usize| whole > 0 && whole.is_multiple_of(part);
        if !(divides(key_heads, heads) && divides(key_heads, key_width) && divides(heads, value_width)) {
            bail!("{OP}: keys of {key_width} and values of {value_width} are not {key_heads} heads that serve {heads}")
        }
        if key_width / key_heads > Self::MAX_KEY_DIM {
            bail!("{OP}: a key may have {} elements, not {}", Self::MAX_KEY_DIM, key_width / key_heads)
        }
        for (name, view, width) in [("q", q, key_width), ("k", k, key_width), ("v", v, value_width)] {
            check::shape(OP, name, view, &[tokens, width])?;
            check::rows(OP, name, view)?;
            check::typed(OP, name, view, &[q.dtype()], q)?;
        }
        check::like(OP, "the gates", self.gates, &[tokens, 2 * heads], q)?;
        for vector in [self.log_rate, self.step_bias] {
            check::flat(OP, "a vector", vector, heads, q)?;
            check::typed(OP, "a vector", vector, &[DType::F32], q)?;
        }
        let (key_dim, value_dim) = (key_width / key_heads, value_width / heads);
        Ok(Sizes { samples, tokens, heads, group: heads / key_heads, key_dim, value_dim })
    }
}

impl Gates {
    fn empty(sizes: Sizes, beside: &Tensor) -> Result<Self> {
        let new = || empty((sizes.tokens, sizes.heads), DType::F32, beside.device());
        Ok(Self { strengths: new()?, log_decays: new()? })
    }
}

/// From a gradient for each value head, that of the key heads which serve them.
fn sum_groups(Sizes { tokens, heads, group, key_dim, .. }: Sizes, each: &Tensor, out: &Tensor) -> Result<()> {
    let members = each.reshape((tokens * heads / group, group * key_dim))?;
    let tensor = empty((tokens * heads / group, key_dim), each.dtype(), each.device())?;
    for member in 0..group {
        Target { tensor: tensor.clone(), accumulate: member > 0 }.store_rows(&members.narrow(
            1,
            member * key_dim,
            key_dim,
        )?)?;
    }
    Target { tensor: out.clone(), accumulate: false }.store_rows(&tensor.reshape(out.shape())?)
}
