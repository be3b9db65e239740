//! What the families with experts share: their keys, and the two ways in which checkpoints store experts.

use candle_core::Result;
use candle_nn::{Init, VarBuilder};
use candle_zero::Param;
use candle_zero_layers::{Choice, ExpertActivation, ExpertLinear, ExpertShare, Experts, Linear, Norm, Part, Router};

use super::llama::Parts;
use crate::ModelOptions;
use crate::config::Keys;
use crate::networks::Routing;

#[derive(Clone, Copy)]
pub(super) struct Mixture {
    pub routing: Routing,
    pub choice: Choice,
    /// Of one expert.
    pub inner: usize,
    /// An expert's gate, value and output layers, where each expert is a module.
    pub names: [&'static str; 3],
    /// Whether a new model's experts are stacked instead.
    pub is_usually_stacked: bool,
}

impl Mixture {
    /// `names` are the keys of the number of experts, of those that a token gets, and of an expert's width. The top of
    /// the softmax is renormalised, and there is no balancing loss.
    pub fn new(keys: Keys, parts: &Parts, [count, chosen, inner]: [&str; 3]) -> Result<Self> {
        // transformers 5 writes the first for every family that it takes to mean the same.
        let count = ["num_local_experts", count].into_iter().find(|key| keys.raw(key).is_some()).unwrap_or(count);
        let (experts, choice) = (keys.size(count)?, Choice::new(keys.size(chosen)?));
        if experts > Choice::MAX_EXPERTS {
            return Err(keys.refuse(count, &format!("a layer can have {} experts", Choice::MAX_EXPERTS)));
        }
        if choice.chosen > experts {
            return Err(keys.refuse(chosen, &format!("there are only {experts} experts")));
        }
        let routing = Routing { layers: parts.config.layers, experts, chosen: choice.chosen, balancing_weight: None };
        let names = ["gate_proj", "up_proj", "down_proj"];
        Ok(Self { routing, choice, inner: keys.size(inner)?, names, is_usually_stacked: false })
    }

    /// With the balancing loss, if the options or the configuration ask for it.
    pub fn with_balancing(mut self, keys: Keys, options: &ModelOptions) -> Result<Self> {
        if options.router_aux_loss || keys.or("output_router_logits", false)? {
            self.routing.balancing_weight = match keys.or("router_aux_loss_coef", 0.001)? {
                weight if weight > 0.0 => Some(weight),
                0.0 if !options.router_aux_loss => None,
                _ => return Err(keys.refuse("router_aux_loss_coef", "the balancing loss needs a weight above 0")),
            };
        }
        Ok(self)
    }

    /// `vb` is the module of its linear layer.
    pub fn router(&self, parts: &Parts, vb: &VarBuilder, has_bias: bool) -> Result<Router> {
        let (experts, init) = (self.routing.experts, Init::Randn { mean: 0.0, stdev: parts.config.init_std });
        let weight = Param::load(vb, (experts, parts.config.width), "weight", init)?.adapted_only_by_name();
        let bias = has_bias.then(|| Param::load(vb, experts, "bias", Init::Const(0.0))).transpose()?;
        Ok(Router::new(Linear::dense(vec![weight], Vec::from_iter(bias), false), self.choice))
    }

    /// `vb` is the module that has `experts`.
    pub fn experts(&self, parts: &Parts, vb: &VarBuilder, router: Router) -> Result<Experts> {
        let (vb, share, inner) = (vb.pp("experts"), ExpertShare::of_engine(self.routing.experts)?, self.inner);
        let (width, std) = (parts.config.width, parts.config.init_std);
        let is_apart = vb.pp(0).pp(self.names[0]).contains_tensor("weight");
        let [up, down] = if vb.contains_tensor("gate_up_proj") || (self.is_usually_stacked && !is_apart) {
            ExpertLinear::load_stacked(&vb, &share, [width, inner], std, false, false)?
        } else {
            let part = |which: usize, outputs| Part { name: self.names[which], outputs, std };
            let up = ExpertLinear::load_apart(&vb, &share, width, &[part(0, inner), part(1, inner)])?;
            [up, ExpertLinear::load_apart(&vb, &share, inner, &[part(2, width)])?]
        };
        Ok(Experts {
            router,
            norm: Norm::default(),
            up,
            activation: ExpertActivation::Gated(parts.activation),
            down,
            share,
        })
    }

    /// The usual module `vb`, with its `gate` and its `experts`.
    pub fn plain(&self, parts: &Parts, vb: &VarBuilder) -> Result<Experts> {
        self.experts(parts, vb, self.router(parts, &vb.pp("gate"), false)?)
    }
}
