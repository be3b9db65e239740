//! From hidden states to a loss, with the logits of only a chunk of tokens at a time.

mod cross_entropy;
mod labels;
mod likeliest;
mod log_probabilities;
mod on_host;
mod prediction;
mod transform;

use candle_core::{DType, Result, Tensor, bail};
use candle_nn::VarBuilder;
use candle_zero::Param;
use candle_zero_kernels::{self as kernels, HeadLoss, HeadOptions, HeadTarget, Target};

pub use self::labels::Labels;
use self::prediction::Logits;
pub use self::prediction::Prediction;
pub use self::transform::{Pooling, Transform};
use crate::{Embedding, Size, TokenSplit};

/// The layer that gives a logit for each word or class. Start from [`new`](Self::new), and set what differs.
#[derive(Clone, Debug)]
pub struct Head {
    /// `[outputs, width]`.
    pub weight: Param,
    /// One for each output.
    pub bias: Option<Param>,
    /// The factor of the logits.
    pub logit_scale: f32,
    /// The bound that `tanh` then squeezes them under.
    pub logit_cap: Option<f32>,
    /// The share of each label's probability that is spread evenly over all outputs.
    pub label_smoothing: f32,
    /// The most tokens whose logits exist at a time, if that is to be less than the head would choose.
    pub max_chunk: Option<usize>,
}

impl Head {
    /// With this weight, which may be an [`Embedding`](crate::Embedding)'s table.
    pub fn new(weight: Param) -> Self {
        Self {
            weight: weight.into_table(),
            bias: None,
            logit_scale: 1.0,
            logit_cap: None,
            label_smoothing: 0.0,
            max_chunk: None,
        }
    }

    /// The head of a model with this `embedding`: that one's table if they are tied, and otherwise one like it.
    pub fn load(vb: &VarBuilder, embedding: &Embedding, stdev: f64, is_tied: bool) -> Result<Self> {
        let &[rows, width] = embedding.table().dims() else { bail!("an embedding's table must be a matrix") };
        let own = if is_tied { embedding.clone() } else { Embedding::load(vb, (rows, width), stdev, false)? };
        Ok(Self::new(if embedding.table().is_tiled() { own.in_tiles() } else { own }.table().clone()))
    }

    /// Of the hidden states that it reads.
    pub fn width(&self) -> usize {
        self.weight.dims()[1]
    }

    /// Nothing is computed until the prediction is asked. `hidden` is `[rows, width]`, with a row for each label.
    pub fn predict(&self, hidden: Tensor, labels: Labels, split: &TokenSplit) -> Result<Prediction> {
        let is_shared = split.sharers.size() > 1;
        let chunk = self.chunk_tokens(!hidden.device().is_cpu(), split.tile, is_shared);
        Prediction::new(Logits::Chunked(self.clone(), chunk), hidden, labels, is_shared)
    }

    /// A GPU needs thousands of rows for its GEMMs to reach full speed. Ranks that share a batch do so to save memory,
    /// and take the fewest that come near it.
    fn chunk_tokens(&self, on_gpu: bool, tile: Option<usize>, is_shared: bool) -> usize {
        let (logits, fewest): (usize, usize) = if on_gpu { (1 << 29, 2048) } else { (1 << 25, 256) };
        let limits = [tile, self.max_chunk, is_shared.then_some(fewest)].into_iter().flatten();
        limits.fold(1 << (logits / self.weight.dims()[0]).max(1).ilog2(), usize::min)
    }

    /// For the fused kernel, with no gradient asked for.
    fn options(&self, chunk_tokens: usize) -> HeadOptions {
        let Self { logit_scale, logit_cap, label_smoothing, .. } = *self;
        HeadOptions { logit_scale, logit_cap, label_smoothing, chunk_tokens, input_grad: false, weight_grad: false }
    }

    /// The fused kernel's loss, and the bias's gradient.
    fn against(&self, x: &Tensor, target: HeadTarget, options: &HeadOptions) -> Result<(HeadLoss, Option<Tensor>)> {
        let bias = self.bias.as_ref().map(Param::weight).transpose()?;
        kernels::head_loss_against(x, &self.weight.weight()?, bias.as_ref(), target, options)
    }

    /// Those of the weight and of the bias, times any `scale`.
    fn store_gradients(&self, gradients: [Option<Tensor>; 2], scale: Option<&Tensor>) -> Result<()> {
        for (param, gradient) in self.params().zip(gradients) {
            if let Some((gradient, target)) = gradient.zip(param.gradient()?) {
                kernels::store(&gradient, scale, &target)?;
            }
        }
        Ok(())
    }

    /// Whether the fused kernel can compute its cross-entropy and that one's gradient in one pass over the logits.
    fn takes_one_pass(&self) -> bool {
        !self.weight.is_tiled()
    }

    /// The bytes that the cross-entropy of `size`'s tokens takes.
    pub fn cost(&self, size: &Size) -> u64 {
        let (workload, zero, outputs) = (size.workload, size.workload.zero, self.weight.dims()[0] as u64);
        let chunk = self.chunk_tokens(workload.on_gpu, zero.tile_tokens, zero.sequence_parallel > 1) as u64;
        let (chunk, rows) = (size.tokens.min(chunk), size.hidden());
        if !self.takes_one_pass() {
            // Three arrays of a tile's logits, and the input's gradient, are in f32.
            let tile = zero.tile_rows.filter(|_| self.weight.is_tiled()).map_or(outputs, |tile| tile as u64);
            return 4 * (3 * chunk * tile + rows) + workload.bytes(3 * rows);
        }
        // The head's own gradient is summed over the chunks in f32.
        workload.bytes(chunk * outputs + 2 * rows) + u64::from(self.weight.is_trainable()) * 4 * outputs * size.width
    }

    /// The arithmetic operations of its forward.
    pub fn operations(&self, size: &Size) -> f64 {
        2.0 * size.hidden() as f64 * self.weight.dims()[0] as f64
    }

    /// All logits of all rows, outside training.
    pub fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        self.weight.expose()?;
        let mut tiles = Vec::new();
        self.weight.for_tiles(|_, tile| kernels::matmul(hidden, &tile.weight()?.t()?, None).map(|z| tiles.push(z)))?;
        self.finish_logits(Tensor::cat(&tiles, 1)?, 0)
    }

    /// f32 `[rows, outputs]` as a node of the graph, for a head of a few outputs that has no scale or cap.
    fn outputs(&self, hidden: &Tensor) -> Result<Tensor> {
        let head = self.clone();
        candle_zero::apply_fn(self.params(), &[hidden], |inputs, _| {
            let (x, weight) = (inputs[0].clone(), self.weight.weight()?);
            let products = Target {
                tensor: kernels::empty((x.dim(0)?, weight.dim(0)?), DType::F32, x.device())?,
                accumulate: false,
            };
            kernels::matmul_into(&x, &weight.t()?, &products)?;
            Ok((self.finish_logits(products.tensor, 0)?, move |dy: Tensor| {
                head.bias
                    .as_ref()
                    .map_or(Ok(None), Param::gradient)?
                    .map_or(Ok(()), |target| target.store(&dy.sum(0)?))?;
                let dy = kernels::converted(&dy, None, x.dtype())?;
                head.weight.gradient()?.map_or(Ok(()), |target| kernels::matmul_into(&dy.t()?, &x, &target))?;
                Ok(vec![Some(kernels::matmul(&dy, &head.weight.weight()?, None)?)])
            }))
        })
    }

    /// The logits of the last row, outside training.
    pub fn last_logits(&self, hidden: &Tensor) -> Result<Tensor> {
        self.logits(&hidden.narrow(0, hidden.dim(0)? - 1, 1)?)?.flatten_all()
    }

    /// From the `products` with the weight's rows from `first` on.
    fn finish_logits(&self, mut products: Tensor, first: usize) -> Result<Tensor> {
        if let Some(bias) = &self.bias {
            let bias = bias.weight()?.narrow(0, first, products.dim(1)?)?.to_dtype(products.dtype())?;
            products = products.broadcast_add(&bias)?;
        }
        match (f64::from(self.logit_scale), self.logit_cap.map(f64::from)) {
            (scale, Some(cap)) => (products * (scale / cap))?.tanh()? * cap,
            (1.0, None) => Ok(products),
            (scale, None) => products * scale,
        }
    }

    fn params(&self) -> impl Iterator<Item = &Param> {
        [&self.weight].into_iter().chain(&self.bias)
    }
}
