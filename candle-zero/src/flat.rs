//! One flat buffer with all that belongs to it: weights, master copy, gradients and moments.

use candle_core::{DType, Result, Tensor};
use candle_zero_kernels::{self as kernels, AdamWStep, Target};

use crate::blueprint::FlatPlan;
use crate::gradients::Gradients;
use crate::layout::Layout;
use crate::loading::Declared;
use crate::optimizer::OptimizerState;
use crate::residency::Residency;
use crate::source::Wanted;
use crate::{Group, Stage, Weights, ZeroConfig};

pub(crate) struct Flat {
    pub unit: usize,
    pub layout: Layout,
    pub weights: Residency,
    /// For each entry, the tensor that the model holds.
    pub vars: Vec<Option<Tensor>>,
    pub gradients: Gradients,
    /// The shard in f32, if it is trained in a narrower type.
    master: Option<Tensor>,
    /// `None` if frozen.
    optimizer: Option<OptimizerState>,
}

impl Flat {
    /// Reads this rank's shard, and no more.
    pub fn load(
        plan: &FlatPlan,
        unit_name: &str,
        params: &[Declared],
        source: &Weights,
        config: &ZeroConfig,
        group: &Group,
    ) -> Result<Self> {
        let layout = plan.layout(config.stage, group.rank(), group.size());
        let sharded = config.stage == Stage::Weights && group.size() > 1;
        let mut weights = Residency::new(unit_name, &layout, sharded, config.dtype, group)?;
        let is_narrow = config.dtype != DType::F32;
        let values = if is_narrow {
            Tensor::zeros(layout.shard_len, DType::F32, group.device())?
        } else {
            weights.shard().clone()
        };
        for piece in layout.pieces(layout.shard()) {
            let Declared { name, shape, init, .. } = &params[piece.param];
            let wanted = Wanted { name, shape, init: *init, seed: config.seed };
            source.read(&wanted, piece.in_tensor, &values.narrow(0, piece.in_range, piece.len)?)?;
        }
        if is_narrow {
            kernels::store(&values, None, &Target { tensor: weights.shard().clone(), accumulate: false })?;
        }
        weights.publish(group)?;
        Ok(Self {
            unit: plan.unit,
            vars: layout.entries.iter().map(|entry| params[entry.param].var.clone()).collect(),
            layout,
            weights,
            gradients: Gradients::default(),
            optimizer: plan.trainable.then(|| OptimizerState::new(&values)).transpose()?,
            master: (is_narrow && plan.trainable).then_some(values),
        })
    }

    pub fn is_trainable(&self) -> bool {
        self.optimizer.is_some()
    }

    /// This rank's shard at the best precision that is kept.
    pub fn master(&self) -> &Tensor {
        self.master.as_ref().unwrap_or(self.weights.shard())
    }

    /// Applies the reduced gradients to the released weights, and sends the result to the other ranks.
    pub fn update(&mut self, group: &Group, step_of: impl Fn(usize) -> Option<AdamWStep>) -> Result<()> {
        let master = self.master().clone();
        let (Some(optimizer), Some(gradient)) = (&mut self.optimizer, self.gradients.reduced()) else { return Ok(()) };
        let narrow_copy = self.master.is_some().then(|| self.weights.shard());
        optimizer.update(&self.layout, &master, gradient, narrow_copy, step_of)?;
        self.weights.publish(group)
    }
}
