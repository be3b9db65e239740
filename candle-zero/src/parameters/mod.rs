//! The tensors that a model has asked for, and how they form units and flat buffers.

mod adapted;
pub(crate) mod blueprint;
mod quantized;
mod role;

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

pub use blueprint::Blueprint;
pub(crate) use blueprint::{FlatPlan, Placements, ROOT};
use candle_core::{DType, Result, Shape, Tensor, TensorId, bail};
use candle_nn::Init;
use candle_zero_kernels::Nf4;
use role::Role;

use crate::config::ZeroConfig;
use crate::lora::{self, Lora};
use crate::names;
use crate::weights::{Origin, Weights, record_elements};

/// How a tensor is kept. Those of one unit that agree in this share a flat buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Format {
    /// Its element type, if that is not the compute type.
    pub dtype: Option<DType>,
    /// If it is quantized. Its flat buffer then holds bytes.
    pub nf4: Option<Nf4>,
    /// Whether it is kept and sent as FP8 records. Its layout, master weights and gradient still count elements.
    pub is_fp8: bool,
    /// Whether every rank holds all of it, at any stage.
    pub is_replicated: bool,
    /// Whether it belongs to experts that ranks share out.
    pub is_shared_out: bool,
}

/// Which of a layer's experts a tensor has, one after another.
#[derive(Clone, Debug)]
pub(crate) struct Experts {
    pub held: Range<usize>,
    pub all: usize,
}

impl Experts {
    /// Those of its own, counted from its first, that `rank` of `ranks` keeps.
    pub fn of_rank(&self, rank: usize, ranks: usize) -> Range<usize> {
        let bound = |rank: usize| (self.all * rank / ranks).clamp(self.held.start, self.held.end) - self.held.start;
        bound(rank)..bound(rank + 1)
    }
}

/// A tensor of experts' matrices that has an adapter.
pub(crate) struct AdaptedStack {
    /// Its own, and then the others that a target may call it by.
    pub names: Vec<String>,
    /// What the adapter's matrices are named after.
    pub layer: String,
    pub transposed: bool,
}

/// Which unit a tensor joins.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Home {
    /// Nothing gathers it before use, so it stays gathered, in the root unit.
    Unclaimed,
    /// A layer gathers it: the unit of its name up to the first index, or the root unit if there is none.
    ByName,
    Unit(String),
    /// Each so many of its rows are a unit.
    Tiles(usize),
    Root,
}

/// A tensor of the model.
pub(crate) struct Declared {
    pub name: String,
    pub shape: Shape,
    pub init: Init,
    /// In place of that: the matrix and its axis along which the lengths are taken that it starts as.
    pub starts_as_lengths: Option<(usize, usize)>,
    pub trainable: bool,
    pub format: Format,
    pub role: Role,
    /// If its format says that they are shared out.
    pub experts: Option<Experts>,
    /// Whether [`ZeroConfig::allow_unused`] names it.
    may_be_unused: bool,
    /// Whether it is part of a module that the starting weights lack.
    pub is_new: bool,
    /// Under LoRA: whether it is saved with the adapter, and not left to the base.
    pub is_in_adapter: bool,
    /// How often the model has asked its `VarBuilder` for it.
    pub requests: usize,
    pub home: Home,
    /// The file that its values came from.
    pub origin: Option<Arc<Origin>>,
    /// What the model holds. Tuned blocks read the flat buffer and hold nothing.
    pub var: Option<Tensor>,
}

impl Declared {
    pub fn decays(&self, config: &ZeroConfig) -> bool {
        self.role.decays && !names::matches_any(&config.no_decay, &self.name)
    }

    /// The elements that it takes of a flat buffer.
    pub fn stored_len(&self) -> usize {
        let (all, each) = (self.shape.elem_count(), record_elements(&self.shape));
        self.format.nf4.map_or(all, |format| all / each * format.bytes(each))
    }

    /// What a model keeps in f32, whatever it computes in, would change its results if it were saved rounded.
    pub fn is_saved_in_f32(&self) -> bool {
        self.format.dtype == Some(DType::F32)
    }

    pub fn is_multiplied_in_fp8(&self, config: &ZeroConfig) -> bool {
        let Role { is_multiplied, is_table, is_router, is_sensitive, .. } = self.role;
        config.fp8 && is_multiplied && !(is_table || is_router || is_sensitive) && self.shape.elem_count() > 0
    }

    pub fn needs_gradient(&self) -> bool {
        self.trainable && !self.role.is_routed && !self.may_be_unused
    }

    /// `None` for a tensor that may be tied: one of the root unit, or one in tiles.
    pub fn unit_name(&self) -> Option<&str> {
        match &self.home {
            Home::Unclaimed | Home::Root | Home::Tiles(_) => None,
            Home::ByName => names::indexed_prefix(&self.name),
            Home::Unit(name) => Some(name),
        }
    }
}

#[derive(Default)]
pub(crate) struct Registry {
    pub params: Vec<Declared>,
    pub by_tensor: HashMap<TensorId, usize>,
    pub by_name: HashMap<String, usize>,
    /// The `Unit`s that are being built, outermost first, each with the tensors that it has asked for.
    pub open_units: Vec<(String, Vec<usize>)>,
    pub closed: bool,
    pub weights: Weights,
    /// The prefixes of tensors that the weights lack, and may.
    pub new_modules: Vec<String>,
    /// The layers that can take an adapter, each with whether its weight is `[inputs, outputs]`.
    pub linear_layers: BTreeMap<String, bool>,
    pub adapted_stacks: Vec<AdaptedStack>,
    /// Once the model is built, its [settled](Lora::settle) settings.
    pub lora: Option<Lora>,
    /// Whether the model has asked for the settings that only its own blocks can honour.
    pub runs_in_tiles: bool,
    pub shares_tokens: bool,
    pub shares_experts: bool,
}

impl Registry {
    pub fn check_honoured(&self, config: &ZeroConfig) -> Result<()> {
        const INSTEAD: &str = "Recompute (--gradient-checkpointing) and --offload-activations work for any model";
        if config.sequence_parallel > 1 && !self.shares_tokens {
            bail!("this model cannot partition its activations: that needs the tuned blocks' attention. {INSTEAD}");
        }
        if config.expert_parallel > 1 && !self.shares_experts {
            bail!("this model has no experts to share out: --expert-parallel-size needs a tuned mixture of experts");
        }
        if config.tile_tokens.is_some() && !self.runs_in_tiles {
            bail!("this model cannot run in tiles: that needs the tuned blocks' backward. {INSTEAD}");
        }
        Ok(())
    }

    pub fn is_new(&self, name: &str) -> bool {
        self.new_modules.iter().any(|module| name.strip_prefix(module).is_some_and(|rest| rest.starts_with('.')))
    }

    /// Whether every tensor is shared, as it is between two models that were meant to have their own.
    pub fn was_built_twice(&self) -> bool {
        let mut requests = self.params.iter().map(|param| param.requests).filter(|&requests| requests > 0);
        requests.clone().count() > 1 && requests.all(|requests| requests > 1)
    }

    /// Adds a tensor that the model does not hold yet, and returns its id.
    pub fn declare(&mut self, name: String, shape: Shape, init: Init, config: &ZeroConfig) -> usize {
        let is_in_adapter = config.lora.as_ref().is_some_and(|lora| {
            let is_not_the_bases = self.weights.is_in_adapter(&name) || self.weights.has_added_tokens(&name, &shape);
            lora::is_added(&name) || lora.saves(&name) || self.is_new(&name) || is_not_the_bases
        });
        let (id, is_free) = (self.params.len(), is_in_adapter || config.lora.is_none());
        self.by_name.insert(name.clone(), id);
        self.params.push(Declared {
            origin: self.weights.origin_of(&name, &shape).cloned(),
            shape,
            init,
            starts_as_lengths: None,
            trainable: config.trains && is_free && !names::matches_any(&config.freeze, &name),
            is_new: self.is_new(&name),
            is_in_adapter,
            format: Format::default(),
            role: Role::by_custom(&name),
            experts: None,
            may_be_unused: names::matches_any(&config.allow_unused, &name),
            requests: 0,
            home: Home::Unclaimed,
            var: None,
            name,
        });
        self.note_use(id, true);
        id
    }

    /// The tensor `name`, which is added to the unit of the tensor `beside` unless it is there already.
    pub fn declare_beside(
        &mut self,
        beside: usize,
        name: String,
        shape: Shape,
        init: Init,
        config: &ZeroConfig,
    ) -> usize {
        let id = self.by_name.get(&name).copied().unwrap_or_else(|| self.declare(name, shape, init, config));
        self.params[id].home = self.params[beside].home.clone();
        self.params[id].role.is_routed = self.params[beside].role.is_routed;
        id
    }

    /// Records that the innermost open unit uses `id`. A tensor that two places use is tied, and joins the root unit.
    pub fn note_use(&mut self, id: usize, is_first: bool) {
        let home = &mut self.params[id].home;
        match self.open_units.last_mut() {
            Some((unit, params)) => {
                params.push(id);
                let own = Home::Unit(unit.clone());
                *home = if is_first || *home == own { own } else { Home::Root };
            }
            None if !is_first => *home = Home::Root,
            None => {}
        }
    }
}
