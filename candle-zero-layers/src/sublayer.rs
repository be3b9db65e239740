//! `x + branch(norm(x))`: what surrounds every mixer and feed-forward network.

use std::any::Any;

use candle_core::{Error, Result, Tensor};
use candle_zero::Param;
use candle_zero_kernels as kernels;

use crate::factor::Factor;
use crate::norm::NormSaved;
use crate::tokens::dropped;
use crate::{Carried, Cost, DropoutKeys, Form, Norm, Site, Size, Tokens};

/// A mixer or a feed-forward network. Its input and its output are `[tokens, width]`, outside candle's graph.
///
/// The forward has two parts, so that a recompute can often stop after the first.
pub trait Branch: Send + Sync + 'static {
    /// What the backward needs besides the input. Never weights: they are released in between.
    type Saved: Send + 'static;

    /// Whether each token's output depends on that token alone, so that it can run in tiles.
    fn is_tokenwise(&self) -> bool {
        false
    }

    /// The form in which it would have its input: that of a [`Linear`](crate::Linear), if nothing else reads it.
    fn input_form(&self) -> Form {
        Form::Plain
    }

    /// Every tensor that it reads.
    fn params(&self) -> Vec<&Param>;

    /// As much of the forward as the backward needs.
    fn begin(&self, x: &Tensor, run: &mut Run) -> Result<Self::Saved>;

    /// The output plus any `residual`, as a new tensor.
    fn finish(&self, saved: &mut Self::Saved, residual: Option<&Tensor>, run: &Run) -> Result<Tensor>;

    /// Writes the gradients of its tensors, and returns that of `x` as a new tensor.
    fn backward(&self, saved: Self::Saved, x: &Tensor, dy: &Tensor, run: &mut Run) -> Result<Tensor>;

    /// What it takes, for the planner.
    fn cost(&self, size: &Size) -> Cost;

    /// Under [`keep_attention`](candle_zero::ZeroConfig::keep_attention): what a second run finds in [`Run::kept`].
    fn keep(&self, _saved: Self::Saved) -> Vec<Tensor> {
        Vec::new()
    }
}

/// What a layer reads besides its input, or the gradients of that.
#[derive(Clone, Default)]
pub struct SideInputs {
    /// A [`RelativeBias`](crate::RelativeBias)'s result.
    pub bias: Option<Tensor>,
    /// An encoder's output.
    pub source: Option<Tensor>,
    /// The layer's own of [`Pass::own_inputs`](crate::Pass::own_inputs).
    pub own: Option<Tensor>,
    /// Keys and values that layers [share](crate::Sharing). The one that makes them leaves them here, and its backward
    /// finds their gradient.
    pub shared: Option<Tensor>,
}

impl SideInputs {
    pub(crate) fn all(&mut self) -> [&mut Option<Tensor>; 4] {
        [&mut self.bias, &mut self.source, &mut self.own, &mut self.shared]
    }
}

/// What one run of a branch is over.
#[non_exhaustive]
pub struct Run<'a> {
    /// The tokens of the pass. A tokenwise branch may be given only some of their rows.
    pub tokens: &'a Tokens,
    /// Those of [`SideInputs::source`].
    pub source_tokens: Option<&'a Tokens>,
    /// For the rows that the branch is given.
    pub keys: DropoutKeys,
    /// A forward finds the values here, and a backward leaves their gradients.
    pub side: SideInputs,
    /// Whether this forward is a recompute, which its backward follows at once.
    pub is_second: bool,
    /// What this and the following branches' first runs were asked to [`keep`](Branch::keep), if they were.
    pub kept: std::slice::Iter<'a, Tensor>,
    pub(crate) carried: Option<&'a Carried>,
    /// The numbers of the layer and of the sublayer.
    pub(crate) place: (usize, usize),
}

impl Run<'_> {
    /// What the branch left in the pass over the tokens before these. `None` if passes are not joined.
    pub fn state(&self) -> Option<Vec<Tensor>> {
        self.carried.map(|carried| carried.before.get(self.place))
    }

    /// Leaves a state for the next pass, if there can be one.
    pub fn leave_state(&self, state: Vec<Tensor>) {
        if let Some(carried) = self.carried.filter(|_| !self.is_second) {
            carried.after.set(self.place, state);
        }
    }

    /// In a backward: the gradient of the state that was left, or nothing if no pass has followed.
    pub fn state_gradient(&self) -> Vec<Tensor> {
        self.carried.map(|carried| carried.gradient.get(self.place)).unwrap_or_default()
    }

    /// In a backward: leaves the gradient of [`state`](Self::state).
    pub fn leave_state_gradient(&self, gradient: Vec<Tensor>) {
        if let Some(carried) = self.carried {
            carried.gradient.set(self.place, gradient);
        }
    }
}

/// `x + dropout(scale · after(branch(before(x))))`.
pub struct Sublayer<B> {
    before: Norm,
    branch: B,
    after: Norm,
    scale: Factor,
    dropout: f32,
    adds_to_normed: bool,
}

struct Whole<S> {
    normed: Tensor,
    before: NormSaved,
    branch: S,
    after: Option<NormSaved>,
}

enum Saved<S> {
    Whole(Whole<S>),
    /// The backward begins each tile again, so the wide activations never exist for more tokens than that.
    Tiled(Tensor, usize),
}

impl<B: Branch> Sublayer<B> {
    /// With a norm `before` the branch, which may be the default.
    pub fn new(before: Norm, branch: B) -> Self {
        Self { before, branch, after: Norm::default(), scale: Factor::new(1.0), dropout: 0.0, adds_to_normed: false }
    }

    /// With a norm of the branch's output.
    pub fn with_norm_after(self, after: Norm) -> Self {
        Self { after, ..self }
    }

    /// With a factor of what is added to the input.
    pub fn with_scale(self, scale: f32) -> Self {
        Self { scale: Factor::new(scale), ..self }
    }

    /// With dropout of what is added to the input.
    pub fn with_dropout(self, dropout: f32) -> Self {
        Self { dropout, ..self }
    }

    /// The branch is added to the normed input instead. That is a model which norms after each sum, such as BERT, with
    /// each norm counted to the sublayer that follows it.
    pub fn adding_to_normed(self) -> Self {
        Self { adds_to_normed: true, ..self }
    }

    fn input_form(&self) -> Form {
        self.branch.input_form().only_if(!self.adds_to_normed)
    }

    fn whole(&self, x: &Tensor, needs_output: bool, run: &mut Run) -> Result<(Option<Tensor>, Whole<B::Saved>)> {
        let (normed, before) = self.before.forward_as(x, self.input_form())?;
        let mut saved = Whole { branch: self.branch.begin(&normed, run)?, normed, before, after: None };
        let has_norm_after = self.after.width().is_some();
        if !needs_output && !has_norm_after {
            return Ok((None, saved));
        }
        let (residual, dropout) =
            (if self.adds_to_normed { &saved.normed } else { x }, run.keys.at(Site::Last, self.dropout)?);
        if !has_norm_after && self.scale.is_one() && dropout.is_none() {
            return Ok((Some(self.branch.finish(&mut saved.branch, Some(residual), run)?), saved));
        }
        let adds_at_once = self.scale.is_one() && dropout.is_none();
        let output = self.branch.finish(&mut saved.branch, None, run)?;
        let (y, after) = self.after.forward_onto(&output, Some(residual).filter(|_| adds_at_once))?;
        let y = match (self.scale.times(y)?, dropout) {
            (y, _) if adds_at_once => y,
            (y, Some(dropout)) => kernels::dropout(&y, &dropout, Some(residual))?,
            (y, None) => kernels::add(residual, &y).map(|()| y)?,
        };
        Ok((needs_output.then_some(y), Whole { after: Some(after), ..saved }))
    }

    fn whole_backward(&self, saved: Whole<B::Saved>, dy: &Tensor, run: &mut Run) -> Result<Tensor> {
        let mut d_output = self.scale.times(dropped(dy.clone(), &run.keys.at(Site::Last, self.dropout)?)?)?;
        if let Some(after) = saved.after {
            d_output = self.after.backward(after, &d_output, None)?;
        }
        let d_normed = self.branch.backward(saved.branch, &saved.normed, &d_output, run)?;
        if self.adds_to_normed {
            kernels::add(dy, &d_normed)?;
        }
        self.before.backward(saved.before, &d_normed, Some(dy).filter(|_| !self.adds_to_normed))
    }

    fn saved(saved: Box<dyn Any + Send>) -> Result<Saved<B::Saved>> {
        saved.downcast().map(|saved| *saved).map_err(|_| Error::Msg("a sublayer got what another saved".to_owned()))
    }
}

/// A sublayer of any branch.
pub(crate) trait AnySublayer: Send + Sync {
    fn params(&self) -> Vec<&Param>;
    /// Gives the output if `needs_output`.
    fn forward(&self, x: &Tensor, needs_output: bool, run: &mut Run) -> Result<(Option<Tensor>, Box<dyn Any + Send>)>;
    fn keep(&self, saved: Box<dyn Any + Send>) -> Vec<Tensor>;
    fn backward(&self, saved: Box<dyn Any + Send>, dy: &Tensor, run: &mut Run) -> Result<Tensor>;
    /// With its input among what is saved, and the operations that its backward does again even without a recompute.
    fn cost(&self, size: &Size) -> (Cost, f64);
}

impl<B: Branch> AnySublayer for Sublayer<B> {
    fn params(&self) -> Vec<&Param> {
        self.before.params().chain(self.branch.params()).chain(self.after.params()).collect()
    }

    fn forward(&self, x: &Tensor, needs_output: bool, run: &mut Run) -> Result<(Option<Tensor>, Box<dyn Any + Send>)> {
        let tokens = x.dim(0)?;
        let Some(tile) = run.tokens.split.tile.filter(|&tile| self.branch.is_tokenwise() && tile < tokens) else {
            return self.whole(x, needs_output, run).map(|(y, saved)| (y, Box::new(Saved::Whole(saved)) as _));
        };
        let y = needs_output.then(|| by_tiles(x, tile, run, |x, _, run| Ok(self.whole(x, true, run)?.0)));
        Ok((y.transpose()?, Box::new(Saved::<B::Saved>::Tiled(x.clone(), tile))))
    }

    fn keep(&self, saved: Box<dyn Any + Send>) -> Vec<Tensor> {
        if let Ok(Saved::Whole(saved)) = Self::saved(saved) { self.branch.keep(saved.branch) } else { Vec::new() }
    }

    fn backward(&self, saved: Box<dyn Any + Send>, dy: &Tensor, run: &mut Run) -> Result<Tensor> {
        match Self::saved(saved)? {
            Saved::Whole(saved) => self.whole_backward(saved, dy, run),
            Saved::Tiled(x, tile) => by_tiles(&x, tile, run, |x, first, run| {
                self.whole_backward(self.whole(x, false, run)?.1, &dy.narrow(0, first, x.dim(0)?)?, run).map(Some)
            }),
        }
    }

    fn cost(&self, size: &Size) -> (Cost, f64) {
        let with_norms = |size: &Size| {
            let (own, after) = (self.branch.cost(size), self.after.saved(size.hidden()));
            let normed = self.before.saved(self.input_form().room(size.tokens, size.width, size));
            Cost { saved: own.saved + normed + after, working: own.working + after, ..own }
        };
        let (whole, tile) = (with_norms(size), size.workload.zero.tile_tokens.map(|tile| tile as u64));
        match tile.filter(|&tile| self.branch.is_tokenwise() && tile < size.tokens) {
            None => (Cost { saved: size.hidden() + whole.saved, ..whole }, 0.0),
            Some(tokens) => {
                let tile = with_norms(&Size { tokens, ..*size });
                let working = 2 * size.hidden() + tile.saved + tile.working;
                (Cost { saved: size.hidden(), working, ..whole }, whole.operations)
            }
        }
    }
}

/// Joins the results of `work`, which gets each tile of `x` with its first row.
fn by_tiles(
    x: &Tensor,
    tile: usize,
    run: &mut Run,
    work: impl Fn(&Tensor, usize, &mut Run) -> Result<Option<Tensor>>,
) -> Result<Tensor> {
    let (tokens, keys, joined) = (x.dim(0)?, run.keys.clone(), kernels::empty(x.shape(), x.dtype(), x.device())?);
    for rows in (0..tokens).step_by(tile).map(|first| first..tokens.min(first + tile)) {
        let part = |all: &Tensor| all.narrow(0, rows.start, rows.len());
        run.keys = keys.of_rows(&rows);
        if let Some(result) = work(&part(x)?, rows.start, run)? {
            kernels::copy(&result, &part(&joined)?)?;
        }
    }
    Ok(joined)
}
