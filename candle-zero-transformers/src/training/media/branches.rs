//! The blocks of RepVGG, MobileOne and FastViT as they are trained, before their branches are folded into one kernel.

use candle::{bail, Module, Result, Tensor};
use candle_nn::{batch_norm, conv2d_no_bias, BatchNorm, Conv2d, Conv2dConfig, VarBuilder};

/// A sum of batch norms, each of a convolution of the input or of the input itself.
pub(crate) struct Branches(Vec<(Option<Conv2d>, BatchNorm)>);

impl Branches {
    /// `kernels` has each convolution's name and size.
    pub fn load(
        kernels: impl IntoIterator<Item = (String, usize)>,
        has_identity: bool,
        [inputs, outputs]: [usize; 2],
        stride: usize,
        groups: usize,
        vb: &VarBuilder,
    ) -> Result<Self> {
        let norm = |vb| batch_norm(outputs, 1e-5, vb);
        let mut branches = Vec::new();
        for (name, size) in kernels {
            let (config, vb) = (Conv2dConfig { padding: size / 2, stride, groups, ..Default::default() }, vb.pp(name));
            branches.push((Some(conv2d_no_bias(inputs, outputs, size, config, vb.pp("conv"))?), norm(vb.pp("bn"))?));
        }
        if has_identity {
            branches.push((None, norm(vb.pp("identity"))?));
        }
        if branches.is_empty() {
            bail!("the weights have no branch of the block {}", vb.prefix());
        }
        Ok(Self(branches))
    }
}

impl Module for Branches {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        let run = |(conv, norm): &(Option<Conv2d>, BatchNorm)| xs.apply(&conv.as_ref())?.apply_t(norm, false);
        self.0[1..].iter().try_fold(run(&self.0[0])?, |sum, branch| sum + run(branch)?)
    }
}
