//! `x + down(activation(up(norm(x))))`, gated or not.

use candle_core::{Result, Tensor};
use candle_zero::Param;
use candle_zero_kernels::{self as kernels, Activation, Target};

use super::norm::{Norm, Normed};
use super::projection::{Adapted, Projection};
use super::tokens::{Noise, Place, dropped};

pub(super) struct FeedForward {
    pub norm: Norm,
    /// If gated, the gate and then the value.
    pub up: Projection,
    pub down: Projection,
    pub activation: Activation,
    pub gated: bool,
    /// On the activation's result.
    pub inner_dropout: f32,
    pub output_dropout: f32,
}

/// The activation's result is not kept: its backward makes it again at the cost of one write.
pub(super) struct Begun {
    normed: Normed,
    up: Tensor,
    /// Of `down`, if it has run.
    adapted: Adapted,
}

pub(super) enum FeedForwardSaved {
    Whole(Begun),
    /// The backward begins each tile again, so the wide activations never exist for more tokens than that.
    Tiled {
        x: Tensor,
        tile: usize,
    },
}

impl FeedForward {
    pub fn params(&self) -> impl Iterator<Item = &Param> {
        self.norm.params().chain(self.up.params()).chain(self.down.params())
    }

    /// The output if `needs_output`. A recompute does without it, and without a third of this piece's work.
    pub fn forward(
        &self,
        x: &Tensor,
        tile: Option<usize>,
        noise: &Noise,
        needs_output: bool,
    ) -> Result<(Option<Tensor>, FeedForwardSaved)> {
        let tokens = x.dim(0)?;
        let Some(tile) = tile.filter(|&tile| tile < tokens) else {
            let mut begun = self.begin(x, noise)?;
            let y = needs_output.then(|| self.finish(x, &mut begun, noise));
            return Ok((y.transpose()?, FeedForwardSaved::Whole(begun)));
        };
        let y = needs_output
            .then(|| by_tiles(x, tile, noise, |x, _, noise| self.finish(x, &mut self.begin(x, noise)?, noise)));
        Ok((y.transpose()?, FeedForwardSaved::Tiled { x: x.clone(), tile }))
    }

    pub fn backward(&self, saved: FeedForwardSaved, dy: &Tensor, noise: &Noise) -> Result<Tensor> {
        match saved {
            FeedForwardSaved::Whole(begun) => self.backward_of(begun, dy, noise),
            FeedForwardSaved::Tiled { x, tile } => by_tiles(&x, tile, noise, |x, first, noise| {
                self.backward_of(self.begin(x, noise)?, &dy.narrow(0, first, x.dim(0)?)?, noise)
            }),
        }
    }

    /// All that the backward needs.
    fn begin(&self, x: &Tensor, noise: &Noise) -> Result<Begun> {
        let normed = self.norm.forward(x)?;
        Ok(Begun { up: self.up.forward(&normed.y, noise)?, normed, adapted: Vec::new() })
    }

    fn finish(&self, x: &Tensor, begun: &mut Begun, noise: &Noise) -> Result<Tensor> {
        let hidden = kernels::activate(&begun.up, self.activation, self.gated)?;
        let hidden = dropped(hidden, &noise.at(Place::Activation, self.inner_dropout))?;
        let residual = self.norm.residual(x, &begun.normed);
        let (y, adapted) = self.down.forward_onto(
            &hidden,
            residual,
            &noise.at(Place::FeedForwardOutput, self.output_dropout),
            noise,
        )?;
        begun.adapted = adapted;
        Ok(y)
    }

    fn backward_of(&self, Begun { normed, up, adapted }: Begun, dy: &Tensor, noise: &Noise) -> Result<Tensor> {
        let inner_dropout = noise.at(Place::Activation, self.inner_dropout);
        let d_down = dropped(dy.clone(), &noise.at(Place::FeedForwardOutput, self.output_dropout))?;
        let d_hidden = dropped(self.down.input_gradient(&d_down, noise)?, &inner_dropout)?;
        let d_up = kernels::activate_backward(&up, &d_hidden, self.activation, self.gated)?;
        drop(up);
        // `activate_backward` has replaced the gradient by the activation's result.
        self.down.weight_gradients(&dropped(d_hidden, &inner_dropout)?, &adapted, &d_down, noise)?;
        self.norm.backward(normed.saved, &self.up.backward(&normed.y, &d_up, noise)?, Some(dy))
    }
}

/// Joins the results of `work`, which gets each tile of `x` with its first row and its noise.
fn by_tiles(
    x: &Tensor,
    tile: usize,
    noise: &Noise,
    work: impl Fn(&Tensor, usize, &Noise) -> Result<Tensor>,
) -> Result<Tensor> {
    let (tokens, joined) = (x.dim(0)?, kernels::empty(x.shape(), x.dtype(), x.device())?);
    for rows in (0..tokens).step_by(tile).map(|first| first..tokens.min(first + tile)) {
        let part = |all: &Tensor| all.narrow(0, rows.start, rows.len());
        let result = work(&part(x)?, rows.start, &noise.rows(&rows)?)?;
        kernels::store(&result, None, &Target { tensor: part(&joined)?, accumulate: false })?;
    }
    Ok(joined)
}
