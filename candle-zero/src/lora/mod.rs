//! LoRA's settings, and the names that PEFT gives to its files and tensors.

mod peft;

use candle_core::{Result, bail};

pub(crate) use self::peft::{FILE_PREFIX, WEIGHTS_STEM};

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
    /// DoRA: the adapted weight gives its rows only their direction, and their lengths are trained apart.
    pub use_dora: bool,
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
    /// The stacks of experts' matrices that have an adapter. The model says that too.
    pub(crate) target_parameters: Vec<String>,
}

impl Lora {
    /// The target that stands for every linear layer but the head, tied ones, routers and experts.
    pub const ALL_LINEAR: &str = "all-linear";

    /// PEFT's defaults otherwise: an alpha of 8, and no dropout.
    pub fn new(rank: usize, target_modules: &[impl AsRef<str>]) -> Self {
        Self {
            rank,
            alpha: 8.0,
            use_rslora: false,
            use_dora: false,
            dropout: 0.0,
            target_modules: target_modules.iter().map(|name| name.as_ref().to_owned()).collect(),
            modules_to_save: Vec::new(),
            base_model: None,
            task_type: None,
            fan_in_fan_out: false,
            target_parameters: Vec::new(),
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
}

/// The end of the name of DoRA's vector.
pub(crate) const MAGNITUDES: &str = ".lora_magnitude_vector";

/// Whether the tensor `name` is one that an adapter adds to a layer.
pub(crate) fn is_added(name: &str) -> bool {
    name.ends_with(MAGNITUDES) || MATRICES.iter().any(|end| name.ends_with(end))
}

/// Whether `target` is the last parts of the name `layer`.
pub(crate) fn selects(target: &str, layer: &str) -> bool {
    layer.strip_suffix(target).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// Whether the whole parts `module` stand somewhere in `name`.
pub(crate) fn is_within(module: &str, name: &str) -> bool {
    format!(".{name}.").contains(&format!(".{module}."))
}
