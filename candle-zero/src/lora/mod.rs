//! LoRA: which layers get an adapter, and which other tensors are trained with it.

mod adapter;
mod peft;

use candle_core::{Device, Result, bail};
use candle_nn::VarBuilder;

pub use self::adapter::Adapter;
pub(crate) use self::peft::{FILE_PREFIX, WEIGHTS_STEM};
use crate::loading::{self, Registry};
use crate::runtime::Runtime;
use crate::{Group, Weights, ZeroConfig, blueprint, names};

/// What the names of a layer's two matrices end in.
pub(crate) const MATRICES: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];
/// Far past any use, and small enough that no size overflows.
const MAX_RANK: usize = 1 << 16;

/// Low-rank adapters, with PEFT's meaning: a layer's output gets `alpha / rank · B·A·dropout(x)` added.
///
/// The base model is frozen. Only the adapters, the modules to save and tensors that the base's weights lack are
/// trained, and [`Engine::save`](crate::Engine::save) writes only those.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Lora {
    /// The inner size of `B·A`.
    pub rank: usize,
    /// Scales the adapters' output.
    pub alpha: f64,
    /// Divide `alpha` by the root of the rank instead.
    pub use_rslora: bool,
    /// The share of an adapter's input that is dropped in training.
    pub dropout: f64,
    /// The linear layers to adapt, by the last parts of their names (`q_proj`, `mlp.up_proj`), or
    /// [`ALL_LINEAR`](Self::ALL_LINEAR). Empty stands for those that the weights have an adapter for.
    pub target_modules: Vec<String>,
    /// Modules that are trained whole, by parts of their names. They get no adapter.
    pub modules_to_save: Vec<String>,
    /// The base's folder or Hub id, for `adapter_config.json`.
    pub base_model: Option<String>,
    /// PEFT's name for the task, such as `CAUSAL_LM`, for `adapter_config.json`.
    pub task_type: Option<String>,
    /// Whether the adapted weights are stored as `[inputs, outputs]`. The model says so as it is built.
    pub(crate) fan_in_fan_out: bool,
}

impl Lora {
    /// The target that stands for every linear layer but the head and tied ones.
    pub const ALL_LINEAR: &str = "all-linear";

    /// PEFT's defaults otherwise: an alpha of 8, and no dropout.
    pub fn new(rank: usize, target_modules: &[impl AsRef<str>]) -> Self {
        Self {
            rank,
            alpha: 8.0,
            use_rslora: false,
            dropout: 0.0,
            target_modules: target_modules.iter().map(|name| name.as_ref().to_owned()).collect(),
            modules_to_save: Vec::new(),
            base_model: None,
            task_type: None,
            fan_in_fan_out: false,
        }
    }

    /// Whether the tensor or module `name` is part of one of the modules to save.
    #[doc(hidden)]
    pub fn saves(&self, name: &str) -> bool {
        self.modules_to_save.iter().any(|module| is_within(module, name))
    }

    pub(crate) fn scale(&self) -> f64 {
        self.alpha / if self.use_rslora { (self.rank as f64).sqrt() } else { self.rank as f64 }
    }

    pub(crate) fn check(&self) -> Result<()> {
        if !(1..=MAX_RANK).contains(&self.rank) {
            bail!("LoRA's rank r must be from 1 to {MAX_RANK}, not {}", self.rank);
        }
        if !((self.scale() as f32).is_normal() && self.alpha > 0.0) {
            bail!("lora_alpha must be a number above 0 that f32 can hold, not {:?}", self.alpha);
        }
        if !(0.0..1.0).contains(&(self.dropout as f32)) {
            bail!("lora_dropout must be at least 0 and below 1, not {}", self.dropout);
        }
        if self.target_modules.len() > 1 && self.target_modules.iter().any(|target| target == Self::ALL_LINEAR) {
            bail!("the LoRA target {} cannot be combined with others", Self::ALL_LINEAR);
        }
        Ok(())
    }

    fn targets(&self, layer: &str, weights: &Weights) -> bool {
        match &self.target_modules[..] {
            [] => weights.is_in_adapter(&format!("{layer}{}", MATRICES[0])),
            targets => targets.iter().any(|target| selects(target, layer)),
        }
    }

    /// The weights of the model that `build` makes, with each adapter's product added to its layer's weight. Nothing is
    /// read or computed until they are loaded or saved, and then a few megabytes at a time.
    pub fn merge<M>(&self, weights: &Weights, build: impl FnOnce(VarBuilder<'static>) -> Result<M>) -> Result<Weights> {
        let config = ZeroConfig { lora: Some(self.clone()), ..ZeroConfig::inference() };
        let runtime = Runtime::new(config, Group::single(&Device::Cpu))?;
        loading::declare(&runtime, weights, build)?;
        let Registry { params, linear_layers, .. } = &*runtime.registry.lock();
        let names: Vec<&str> = params.iter().map(|param| &*param.name).collect();
        weights.merged(&names, self.scale(), |layer| linear_layers[layer])
    }

    /// Once the model is built: checks these settings against it, and returns them as PEFT needs them written.
    pub(crate) fn settle(&self, registry: &Registry) -> Result<Self> {
        let Registry { params, linear_layers, weights, .. } = registry;
        let adapted: Vec<&str> = params.iter().filter_map(|param| param.name.strip_suffix(MATRICES[0])).collect();
        let unread = blueprint::unread(weights.adapter_names(), params, weights)?;
        if !unread.is_empty() {
            bail!(
                "the model has no place for the adapter's {}: check that it belongs to this model, and that its \
                 target_modules are linear layers other than the head",
                names::sample_of(&unread)
            );
        }
        let mut stored = params.iter().filter(|param| self.saves(&param.name) || is_matrix(&param.name));
        stored.try_for_each(|param| weights.check_adapter(&param.name, &param.shape))?;
        let mut absent =
            self.modules_to_save.iter().filter(|module| !params.iter().any(|p| is_within(module, &p.name)));
        if let Some(module) = absent.next().filter(|_| !weights.has_adapter()) {
            bail!("the module to save \"{module}\" is not in the model: give whole parts of a tensor's name");
        }
        // PEFT's own files often list targets that a model lacks.
        let mut idle = self.target_modules.iter().filter(|target| !adapted.iter().any(|layer| selects(target, layer)));
        if let Some(target) = idle.next().filter(|_| adapted.is_empty() || !weights.has_adapter()) {
            let mut kinds: Vec<&str> = linear_layers.keys().filter_map(|name| name.rsplit('.').next()).collect();
            kinds.sort_unstable();
            kinds.dedup();
            bail!(
                "the LoRA target \"{target}\" names no layer that can take an adapter. Those are: {}. An embedding, \
                 a head or any other module can be trained whole, as a module to save",
                if kinds.is_empty() { "none".to_owned() } else { kinds.join(", ") }
            );
        }
        if adapted.is_empty() {
            bail!("LoRA has no layer to adapt: name its target modules");
        }
        let mut routed = params.iter().filter(|param| param.role.is_routed && self.dropout > 0.0);
        if let Some(expert) = routed.find_map(|param| param.name.strip_suffix(MATRICES[0])) {
            bail!("lora_dropout cannot apply to {expert}, whose tokens a router picks: set it to 0");
        }

        let mut settled = self.clone();
        settled.fan_in_fan_out = adapted.iter().any(|layer| linear_layers.get(*layer) == Some(&true));
        if self.target_modules.is_empty() {
            settled.target_modules = adapted.into_iter().map(str::to_owned).collect();
        }
        settled.modules_to_save.extend(registry.new_modules.iter().filter(|module| !self.saves(module)).cloned());
        Ok(settled)
    }
}

/// Whether the tensor `name` is an adapter's `A` or `B`.
pub(crate) fn is_matrix(name: &str) -> bool {
    MATRICES.iter().any(|end| name.ends_with(end))
}

/// Whether the whole parts `module` stand somewhere in `name`.
fn is_within(module: &str, name: &str) -> bool {
    format!(".{name}.").contains(&format!(".{module}."))
}

fn selects(target: &str, layer: &str) -> bool {
    target == Lora::ALL_LINEAR || format!(".{layer}").ends_with(&format!(".{target}"))
}
