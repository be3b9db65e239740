//! Which of a model's layers get an adapter, and which other tensors are trained with it.

use candle_core::{Result, bail};

use super::{Registry, Role, blueprint};
use crate::lora::{Lora, MATRICES, is_added, is_within, selects};
use crate::names;
use crate::weights::Weights;

impl Lora {
    pub(crate) fn targets(&self, layer: &str, only_by_name: bool, weights: &Weights) -> bool {
        match &self.target_modules[..] {
            [] => weights.is_in_adapter(&format!("{layer}{}", MATRICES[0])),
            [all] if all == Self::ALL_LINEAR => !only_by_name,
            targets => targets.iter().any(|target| selects(target, layer)),
        }
    }

    /// Once the model is built: checks these settings against it, and returns them as PEFT needs them written.
    pub(crate) fn settle(&self, registry: &Registry) -> Result<Self> {
        let Registry { params, linear_layers, adapted_stacks, weights, .. } = registry;
        let adapted: Vec<&str> = params.iter().filter_map(|param| param.name.strip_suffix(MATRICES[0])).collect();
        let unread = blueprint::unread(weights.adapter_names(), params, weights)?;
        if !unread.is_empty() {
            bail!(
                "the model has no place for the adapter's {}: check that it belongs to this model, and that its \
                 target_modules are linear layers other than the head",
                names::sample_of(&unread)
            );
        }
        let mut stored = params.iter().filter(|param| self.saves(&param.name) || is_added(&param.name));
        stored.try_for_each(|param| weights.check_adapter(&param.name, &param.shape))?;
        let mut absent =
            self.modules_to_save.iter().filter(|module| !params.iter().any(|p| is_within(module, &p.name)));
        if let Some(module) = absent.next().filter(|_| !weights.has_adapter()) {
            bail!("the module to save \"{module}\" is not in the model: give whole parts of a tensor's name");
        }
        // PEFT's own files often list targets that a model lacks.
        let all_names =
            || adapted.iter().copied().chain(adapted_stacks.iter().flat_map(|stack| &stack.names).map(String::as_str));
        let names_any = |target: &str| all_names().any(|layer| target == Self::ALL_LINEAR || selects(target, layer));
        let mut idle = self.target_modules.iter().filter(|target| !names_any(target));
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
        if let Some(stack) = self.target_parameters.first().filter(|_| adapted_stacks.is_empty()) {
            bail!("target_parameters names {stack}, but only experts that the base has stacked can be adapted so");
        }
        let mut routed = params.iter().filter(|param| param.role.is_routed);
        match routed.find_map(|param| param.name.strip_suffix(MATRICES[0])) {
            Some(expert) if self.dropout > 0.0 => {
                bail!("lora_dropout cannot apply to {expert}, whose tokens a router picks: set it to 0")
            }
            Some(expert) if self.use_dora => bail!("use_dora cannot apply to {expert}: leave routers and experts out"),
            _ if self.use_dora && self.dropout > 0.0 && params.iter().any(|param| param.trainable) => {
                bail!("lora_dropout cannot apply under use_dora, which folds the adapter into its weight: set it to 0")
            }
            _ => {}
        }

        let mut settled = self.clone();
        settled.fan_in_fan_out = adapted.iter().any(|layer| linear_layers.get(*layer) == Some(&true));
        // PEFT would read the targets as also meaning experts, or the layers of a part that is not trained here.
        let is_all_linear = self.target_modules == [Self::ALL_LINEAR];
        let is_meant = |name: &String| {
            let layer =
                name.strip_suffix(".weight").filter(|_| weights.shape(name).is_some_and(|shape| shape.rank() == 2));
            let layer = layer.filter(|layer| names::indexed_prefix(layer).is_some() && !Role::by_custom(name).is_table);
            layer.is_some_and(|layer| is_all_linear || self.target_modules.iter().any(|own| is_within(own, layer)))
        };
        let mean_more = (is_all_linear && params.iter().any(|param| param.role.is_adapted_by_name))
            || blueprint::unread(weights.names(), params, weights)?.iter().any(is_meant);
        if self.target_modules.is_empty() || !adapted_stacks.is_empty() || mean_more {
            let layers = adapted.into_iter().filter(|layer| linear_layers.contains_key(*layer));
            settled.target_modules = layers.map(str::to_owned).collect();
        }
        settled.target_parameters = adapted_stacks.iter().map(|stack| stack.names[0].clone()).collect();
        settled.modules_to_save.extend(registry.new_modules.iter().filter(|module| !self.saves(module)).cloned());
        Ok(settled)
    }
}
