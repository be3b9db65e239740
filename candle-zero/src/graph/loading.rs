//! Builds a model on tensors that have no values yet, and collects them.

use std::cell::RefCell;
use std::sync::Arc;

use candle_core::{DType, Device, Error, Result, Shape, Tensor, bail};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};

use super::Runtime;
use crate::collectives::Group;
use crate::config::{Placement, ZeroConfig};
use crate::error::{self, EngineError};
use crate::lora::Lora;
use crate::parameters::{Blueprint, Declared, Registry};
use crate::storage;
use crate::weights::Weights;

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
    runtime.registry.lock().choose_quantized(&runtime.config)?;
    runtime.registry.lock().check_honoured(&runtime.config).map(|()| model)
}

/// [`declare`] on one CPU rank, for what needs the model's tensors but not their values.
fn declare_alone<M>(
    config: ZeroConfig,
    weights: &Weights,
    build: impl FnOnce(VarBuilder<'static>) -> Result<M>,
) -> Result<(Arc<Runtime>, M)> {
    let config = ZeroConfig { dtype: DType::F32, offload_activations: Placement::Device, ..config };
    let runtime = Runtime::new(config, Group::single(&Device::Cpu))?;
    declare(&runtime, weights, build).map(|model| (runtime, model))
}

impl Blueprint {
    /// Makes every check that [`Engine::load`](crate::Engine::load) makes, but reads no weights and needs no device.
    /// The model that comes with it has shapes, and never any values.
    pub fn of<M>(
        config: &ZeroConfig,
        weights: &Weights,
        build: impl FnOnce(VarBuilder<'static>) -> Result<M>,
    ) -> Result<(Self, M)> {
        config.check()?;
        let (runtime, model) = declare_alone(config.clone(), weights, build)?;
        Ok((Self::described(&runtime.registry.lock(), config)?, model))
    }
}

impl Lora {
    /// The weights of the model that `build` makes, with each adapter's product added to its layer's weight. A quantized
    /// weight first gets the values that training saw. Nothing is read or computed until they are loaded or saved, and
    /// then a few megabytes at a time, or a matrix at a time where it is quantized or under DoRA.
    pub fn merge<M>(&self, weights: &Weights, build: impl FnOnce(VarBuilder<'static>) -> Result<M>) -> Result<Weights> {
        let config = ZeroConfig { lora: Some(self.clone()), ..ZeroConfig::inference() };
        let (runtime, _) = declare_alone(config, weights, build)?;
        let Registry { params, linear_layers, adapted_stacks, .. } = &*runtime.registry.lock();
        let names: Vec<&str> = params.iter().map(|param| &*param.name).collect();
        let layer_of = |name: &str| match adapted_stacks.iter().find(|stack| stack.names[0] == name) {
            Some(stack) => Some((stack.layer.clone(), stack.transposed)),
            None => name.strip_suffix(".weight").and_then(|layer| Some((layer.to_owned(), *linear_layers.get(layer)?))),
        };
        let in_f32 = params.iter().filter(|param| param.is_saved_in_f32()).map(|param| param.name.clone());
        let quantized = params.iter().filter_map(|param| Some((&*param.name, param.format.nf4?)));
        Ok(weights.clone().rounded(quantized).merged(&names, self.scale(), layer_of)?.keeping_in_f32(in_f32))
    }
}

fn loading_runtime() -> Result<Arc<Runtime>> {
    current().ok_or_else(|| Error::Msg("a tuned model must be built inside `Engine::load`".to_owned()))
}

/// While loading: [`ZeroConfig::tile_tokens`], with the promise to honour it.
pub fn tile_tokens() -> Result<Option<usize>> {
    let runtime = loading_runtime()?;
    runtime.registry.lock().runs_in_tiles = true;
    Ok(runtime.config.tile_tokens)
}

/// While loading: the [`ZeroConfig::sequence_parallel`] ranks that get the same micro-batches as this one, with the
/// promise that each computes only its part of their loss.
pub fn sequence_group() -> Result<Group> {
    let runtime = loading_runtime()?;
    runtime.registry.lock().shares_tokens = true;
    Ok(runtime.mesh.sequence.clone())
}

/// While loading: the ranks that share out the experts, with the promise to send each token to its experts' ranks, and
/// [their number](ZeroConfig::expert_parallel). In a [`Blueprint`] the group has only one.
pub fn expert_group() -> Result<(Group, usize)> {
    let runtime = loading_runtime()?;
    runtime.registry.lock().shares_experts = true;
    Ok((runtime.mesh.experts.clone(), runtime.config.expert_parallel))
}
