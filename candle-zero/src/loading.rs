//! Collects the tensors that a model asks for while it is being built.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use candle_core::{DType, Device, Error, Result, Shape, Tensor, TensorId, bail};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};

use crate::error::{self, EngineError};
use crate::role::Role;
use crate::runtime::Runtime;
use crate::source::Origin;
use crate::{Lora, Weights, ZeroConfig, lora, names, storage};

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
    pub trainable: bool,
    pub role: Role,
    /// Whether [`ZeroConfig::allow_unused`] names it.
    may_be_unused: bool,
    /// Whether it is part of a module that the starting weights lack.
    pub is_new: bool,
    /// Under LoRA: whether it is saved with the adapter, and not left to the base.
    pub is_in_adapter: bool,
    /// How often the model has asked its `VarBuilder` for it.
    requests: usize,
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
    by_name: HashMap<String, usize>,
    /// The `Unit`s that are being built, outermost first, each with the tensors that it has asked for.
    pub open_units: Vec<(String, Vec<usize>)>,
    pub closed: bool,
    pub weights: Weights,
    /// The prefixes of tensors that the weights lack, and may.
    pub new_modules: Vec<String>,
    /// The layers that can take an adapter, each with whether its weight is `[inputs, outputs]`.
    pub linear_layers: BTreeMap<String, bool>,
    /// Once the model is built, its [settled](Lora::settle) settings.
    pub lora: Option<Lora>,
}

impl Registry {
    fn is_new(&self, name: &str) -> bool {
        self.new_modules.iter().any(|module| name.strip_prefix(module).is_some_and(|rest| rest.starts_with('.')))
    }

    /// Whether every tensor is shared, as it is between two models that were meant to have their own.
    fn was_built_twice(&self) -> bool {
        let mut requests = self.params.iter().map(|param| param.requests).filter(|&requests| requests > 0);
        requests.clone().count() > 1 && requests.all(|requests| requests > 1)
    }

    /// Adds a tensor that the model does not hold yet, and returns its id.
    fn declare(&mut self, name: String, shape: Shape, init: Init, config: &ZeroConfig) -> usize {
        let is_in_adapter = config.lora.as_ref().is_some_and(|lora| {
            let is_not_the_bases = self.weights.is_in_adapter(&name) || self.weights.has_added_tokens(&name, &shape);
            lora::is_matrix(&name) || lora.saves(&name) || self.is_new(&name) || is_not_the_bases
        });
        let (id, is_free) = (self.params.len(), is_in_adapter || config.lora.is_none());
        self.by_name.insert(name.clone(), id);
        self.params.push(Declared {
            origin: self.weights.origin_of(&name, &shape).cloned(),
            shape,
            init,
            trainable: config.trains && is_free && !names::matches_any(&config.freeze, &name),
            is_new: self.is_new(&name),
            is_in_adapter,
            role: Role::by_custom(&name),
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
    fn note_use(&mut self, id: usize, is_first: bool) {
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

struct Backend {
    runtime: Arc<Runtime>,
    weights: Weights,
}

impl SimpleBackend for Backend {
    fn get(&self, shape: Shape, name: &str, init: Init, dtype: DType, device: &Device) -> Result<Tensor> {
        let (config, own_device) = (&self.runtime.config, self.runtime.group.device());
        if dtype != config.dtype || !device.same_device(own_device) {
            let (wanted, own) = ((dtype, device.location()), (config.dtype, own_device.location()));
            bail!("the model asks for {name} as {wanted:?}, but the engine holds all weights as {own:?}");
        }
        let registry = &mut *self.runtime.registry.lock();
        if self.weights.shape(name).is_some() || !registry.is_new(name) {
            self.weights.check(name, &shape)?;
        }
        if registry.closed {
            bail!("the model asks for {name} after loading has ended");
        }
        if let Some(&id) = registry.by_name.get(name) {
            registry.note_use(id, false);
            registry.params[id].requests += 1;
            return match &registry.params[id] {
                Declared { var: Some(var), .. } if *var.shape() == shape => Ok(var.clone()),
                _ => bail!("the model asks for {name} twice, in different ways"),
            };
        }
        let id = registry.declare(name.to_owned(), shape.clone(), init, config);
        let var = storage::released_weight(shape, dtype, device, registry.params[id].trainable)?;
        registry.by_tensor.insert(var.id(), id);
        (registry.params[id].var, registry.params[id].requests) = (Some(var.clone()), 1);
        Ok(var)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        let missing =
            || Error::Msg(format!("tensor {name} is not in {}, and the model gives no shape", self.weights.origin()));
        self.get(self.weights.shape(name).ok_or_else(missing)?.clone(), name, Init::default(), dtype, device)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.weights.shape(name).is_some()
    }
}

thread_local! {
    // A `VarBuilder` hides its backend, and layers are made from bare tensors: this is how they find the engine.
    static LOADING: RefCell<Option<Arc<Runtime>>> = const { RefCell::new(None) };
}

/// The engine that is loading a model on this thread.
pub(crate) fn current() -> Option<Arc<Runtime>> {
    LOADING.with_borrow(Clone::clone)
}

/// Marks a module that pretrained weights may lack, such as a new classifier, and returns `vb` as it is.
///
/// If the weights have no tensor under the prefix of `vb`, its tensors are drawn as their hints say, with a notice, and
/// are the same on any layout. Any other tensor that is missing is an error. Under LoRA, a new module is trained whole.
pub fn may_be_new(vb: VarBuilder<'_>) -> VarBuilder<'_> {
    if let Some(runtime) = current() {
        let (registry, module) = (&mut *runtime.registry.lock(), vb.prefix());
        if registry.weights.lacks(&module) && !registry.new_modules.contains(&module) {
            registry.new_modules.push(module);
        }
    }
    vb
}

/// Runs `build` on weights that have no memory yet, and closes the registry.
pub(crate) fn declare<M>(
    runtime: &Arc<Runtime>,
    weights: &Weights,
    build: impl FnOnce(VarBuilder<'static>) -> Result<M>,
) -> Result<M> {
    struct Scope(Option<Arc<Runtime>>);
    impl Drop for Scope {
        fn drop(&mut self) {
            if let Some(runtime) = LOADING.replace(self.0.take()) {
                runtime.registry.lock().closed = true;
            }
        }
    }

    if runtime.registry.lock().closed {
        return Err(EngineError::SecondModel.into());
    }
    runtime.registry.lock().weights = weights.clone();
    let _scope = Scope(LOADING.replace(Some(runtime.clone())));
    let backend = Box::new(Backend { runtime: runtime.clone(), weights: weights.clone() });
    let vb = VarBuilder::from_backend(backend, runtime.config.dtype, runtime.group.device().clone());
    let model = build(vb).map_err(|original| match error::is_about_a_released_weight(&original) {
        true => EngineError::ComputesWhileLoading { original }.into(),
        false => original,
    })?;
    if runtime.registry.lock().was_built_twice() {
        return Err(EngineError::SecondModel.into());
    }
    let settled = runtime.config.lora.as_ref().map(|lora| lora.settle(&runtime.registry.lock())).transpose()?;
    runtime.registry.lock().lora = settled;
    runtime.cuts.check_honoured(&runtime.config).map(|()| model)
}
