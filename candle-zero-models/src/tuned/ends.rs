//! The blocks before and after a stack of layers: embedding, final norm and head.

use candle_core::{Result, Tensor};
use candle_nn::{Init, VarBuilder};
use candle_zero::{Block, Needs, Param};
use candle_zero_kernels::{self as kernels, Dropout, HeadLoss, HeadOptions, Lookup, Target};

use super::norm::{Norm, NormSaved, Normed};
use super::tiled_vocabulary::{self, TiledHead};
use super::tokens::{Tokens, dropped};

/// A `[vocabulary, width]` matrix. Unless something else uses it too, it is a unit of its own.
pub(super) fn load_table(vb: &VarBuilder, shape: (usize, usize), stdev: f64, is_shared: bool) -> Result<Param> {
    let table = Param::load(vb, shape, "weight", Init::Randn { mean: 0.0, stdev })?;
    Ok(if is_shared { table.in_root() } else { table.in_unit(&vb.prefix()) })
}

/// Its rows are added to the input, if there is one.
pub(super) struct Embed {
    pub table: Param,
    pub ids: Lookup,
    /// PyTorch gives the padding token's row no gradient from the embedding.
    pub padding_id: Option<u32>,
    pub dropout: Option<Dropout>,
}

impl Block for Embed {
    type Saved = ();

    fn params(&self) -> Vec<&Param> {
        vec![&self.table]
    }

    fn recomputes(&self) -> bool {
        false
    }

    fn forward(&self, inputs: &[Tensor], _: &Needs) -> Result<(Vec<Tensor>, ())> {
        let rows = match self.table.is_tiled() {
            true => tiled_vocabulary::embedding(&self.table, &self.ids)?,
            false => kernels::embedding(&self.table.weight()?, &self.ids)?,
        };
        inputs.iter().try_for_each(|input| super::add_to(&rows, input))?;
        Ok((vec![dropped(rows, &self.dropout)?], ()))
    }

    fn backward(&self, (): (), output_grads: Vec<Option<Tensor>>) -> Result<Vec<Option<Tensor>>> {
        let dy = dropped(super::only(output_grads)?, &self.dropout)?;
        if self.table.is_tiled() {
            tiled_vocabulary::embedding_backward(&dy, &self.table, &self.ids, self.padding_id)?;
        } else if let Some(target) = self.table.gradient()? {
            kernels::embedding_backward(&dy, &self.ids, self.padding_id, &target)?;
        }
        Ok(vec![Some(dy)])
    }
}

/// A norm at either end of a stack.
pub(super) struct FinalNorm {
    pub norm: Norm,
    pub dropout: Option<Dropout>,
}

impl Block for FinalNorm {
    type Saved = NormSaved;

    fn params(&self) -> Vec<&Param> {
        self.norm.params().collect()
    }

    fn recomputes(&self) -> bool {
        false
    }

    fn forward(&self, inputs: &[Tensor], _: &Needs) -> Result<(Vec<Tensor>, NormSaved)> {
        let Normed { y, saved } = self.norm.forward(&inputs[0])?;
        Ok((vec![dropped(y, &self.dropout)?], saved))
    }

    fn backward(&self, saved: NormSaved, output_grads: Vec<Option<Tensor>>) -> Result<Vec<Option<Tensor>>> {
        Ok(vec![Some(self.norm.backward(saved, &dropped(super::only(output_grads)?, &self.dropout)?, None)?)])
    }
}

#[derive(Clone)]
pub(super) struct Head {
    pub weight: Param,
    pub bias: Option<Param>,
    pub logit_scale: f32,
}

impl Head {
    pub fn new(weight: Param) -> Self {
        Self { weight: weight.into_head(), bias: None, logit_scale: 1.0 }
    }

    /// The summed cross-entropy of `hidden`, this rank's part of `tokens`, with a label for each of the batch's tokens. Rows
    /// without a label cost nothing.
    pub fn loss_sum(
        &self,
        hidden: &Tensor,
        tokens: &Tokens,
        labels: impl Iterator<Item = Option<u32>>,
    ) -> Result<Tensor> {
        self.loss_of_rows(hidden, &tokens.share.select(labels), Some(tokens))
    }

    /// The same with a label for each row of `hidden`, whose chunks follow the cuts of the `tokens` that it comes from.
    pub fn loss_of_rows(&self, hidden: &Tensor, labels: &[Option<u32>], tokens: Option<&Tokens>) -> Result<Tensor> {
        let (rows, labels): (Vec<u32>, _) = (0..).zip(labels).filter_map(|(row, &label)| Some((row, label?))).unzip();
        let (tile, is_shared) = tokens.map_or((None, false), |tokens| (tokens.tile, tokens.share.sharers.size() > 1));
        let chunk = chunk_tokens(self.weight.dims()[0], hidden.device().is_cpu(), tile, is_shared);
        let call = HeadCall { head: self.clone(), rows: Lookup::new(&rows, hidden.device())?, labels, chunk };
        if self.weight.is_tiled() { super::run(TiledHead(call), &[hidden]) } else { super::run(call, &[hidden]) }
    }

    /// Outside training.
    pub fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        self.weight.expose()?;
        let mut tiles = Vec::new();
        self.weight.for_tiles(|_, tile| kernels::matmul(hidden, &tile.weight()?.t()?, None).map(|z| tiles.push(z)))?;
        let biased =
            self.bias.iter().try_fold(Tensor::cat(&tiles, 1)?, |logits, bias| logits.broadcast_add(&bias.weight()?))?;
        biased * f64::from(self.logit_scale)
    }

    /// The logits of the last row, outside training.
    pub fn last_logits(&self, hidden: &Tensor) -> Result<Tensor> {
        self.logits(&hidden.narrow(0, hidden.dim(0)? - 1, 1)?)?.flatten_all()
    }
}

/// How many tokens' logits exist at a time. A GPU needs thousands of rows for its GEMMs to reach full speed. Ranks that
/// share a batch do so to save memory, and take the fewest that come near it.
pub(super) fn chunk_tokens(vocab_size: usize, on_cpu: bool, tile: Option<usize>, is_shared: bool) -> usize {
    let (logits, fewest): (usize, usize) = if on_cpu { (1 << 25, 256) } else { (1 << 29, 2048) };
    let limits = tile.into_iter().chain(is_shared.then_some(fewest));
    limits.fold(1 << (logits / vocab_size).max(1).ilog2(), usize::min)
}

/// Its forward already works out the gradients, while each chunk of logits exists; the backward only scales them.
pub(super) struct HeadCall {
    pub head: Head,
    pub rows: Lookup,
    pub labels: Vec<u32>,
    pub chunk: usize,
}

pub(super) struct HeadSaved {
    tokens: usize,
    input_grad: Option<Tensor>,
    weight_grad: Option<Tensor>,
    bias_grad: Option<Tensor>,
}

impl Block for HeadCall {
    type Saved = HeadSaved;

    fn params(&self) -> Vec<&Param> {
        [&self.head.weight].into_iter().chain(&self.head.bias).collect()
    }

    fn recomputes(&self) -> bool {
        false
    }

    fn forward(&self, inputs: &[Tensor], needs: &Needs) -> Result<(Vec<Tensor>, HeadSaved)> {
        let (hidden, Head { weight, bias, logit_scale }) = (&inputs[0], &self.head);
        let options = HeadOptions {
            logit_scale: *logit_scale,
            chunk_tokens: self.chunk,
            // The bias's gradient comes with either of the others.
            input_grad: needs.backward && (needs.input_grads[0] || bias.is_some()),
            weight_grad: needs.backward && weight.is_trainable(),
        };
        let (rows, bias) = (kernels::embedding(hidden, &self.rows)?, bias.as_ref().map(Param::weight).transpose()?);
        let (HeadLoss { loss_sum, input_grad, weight_grad }, bias_grad) =
            kernels::head_loss_with_bias(&rows, &weight.weight()?, bias.as_ref(), &self.labels, &options)?;
        Ok((vec![loss_sum], HeadSaved { tokens: hidden.dim(0)?, input_grad, weight_grad, bias_grad }))
    }

    fn backward(&self, saved: HeadSaved, output_grads: Vec<Option<Tensor>>) -> Result<Vec<Option<Tensor>>> {
        let scale = super::only(output_grads)?;
        for (param, gradient) in self.params().into_iter().zip([saved.weight_grad, saved.bias_grad]) {
            if let Some((gradient, target)) = gradient.zip(param.gradient()?) {
                kernels::store(&gradient, Some(&scale), &target)?;
            }
        }
        let Some(d_rows) = saved.input_grad else { return Ok(Vec::new()) };
        let scaled =
            Target { tensor: kernels::empty(d_rows.shape(), d_rows.dtype(), d_rows.device())?, accumulate: false };
        kernels::store(&d_rows, Some(&scale), &scaled)?;
        Ok(vec![Some(among_all_tokens(&scaled.tensor, &self.rows, saved.tokens)?)])
    }
}

/// The gradient of all `tokens` from that of their picked `rows`, with zeros for the others.
pub(super) fn among_all_tokens(d_rows: &Tensor, rows: &Lookup, tokens: usize) -> Result<Tensor> {
    let tensor = kernels::empty((tokens, d_rows.dim(1)?), d_rows.dtype(), d_rows.device())?;
    let all = Target { tensor, accumulate: false };
    kernels::embedding_backward(d_rows, rows, None, &all).map(|()| all.tensor)
}
