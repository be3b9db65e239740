//! Convolutional classifiers of images.

use super::super::{join, Edits};
use super::{readable, with_sizes, IN_ENGINE};
use crate::edit::{prepend, replace, replace_each, Edit};

pub fn all() -> Edits {
    vec![
        ("models/convmixer.rs", convmixer()),
        ("models/convnext.rs", readable(&["Config"])),
        ("models/efficientnet.rs", readable(&["MBConvConfig"])),
        ("models/efficientvit.rs", readable(&["Config"])),
        ("models/fastvit.rs", fastvit()),
        ("models/mobilenetv4.rs", readable(&["Config", "BlockType"])),
        ("models/mobileone.rs", mobileone()),
        ("models/repvgg.rs", repvgg()),
        (
            "models/resnet.rs",
            join([resnet("resnet", "with_sizes"), resnet("bottleneck_resnet", "bottleneck_with_sizes")]),
        ),
        ("models/vgg.rs", vgg()),
    ]
}

/// candle's own op has the wrong gradient.
fn max_pool(item: &str, arguments: &str) -> Edit {
    let pool = format!(".apply(&|xs: &candle::Tensor| candle_nn::ops::max_pool2d(xs, {arguments}))");
    replace(item, &format!(".max_pool2d_with_stride({arguments})"), &pool)
}

/// In an engine, a block runs its branches one by one, where upstream folds them into one kernel as it loads.
fn unfolded(block: &str, code: &str) -> Edit {
    prepend(block, &format!("if {IN_ENGINE} {{ use crate::training::media::Branches; {code} }}"))
}

fn convmixer() -> Vec<Edit> {
    let signature = "with_sizes(nclasses: usize, dim: usize, depth: usize, kernel_size: usize, patch_size: usize, \
                     vb: VarBuilder) -> Result<candle_nn::Func<'static>>";
    vec![
        with_sizes("convmixer", "with_sizes(nclasses, dim, depth, kernel_size, patch_size, vb)", signature),
        // The head follows the blocks, a pooling and a flattening.
        replace("convmixer", "vb.pp(25)", "vb.pp(depth + 5)"),
    ]
}

fn fastvit() -> Vec<Edit> {
    let block = r#"
        let kernels = [("conv_kxk.0".to_owned(), kernel), ("conv_scale".to_owned(), 1)];
        let kernels = kernels.into_iter().filter(|(name, _)| vb.contains_tensor(&format!("{name}.conv.weight")));
        let groups = in_channels.checked_div(group_size).unwrap_or(1);
        let has_identity = vb.contains_tensor("identity.weight");
        let branches = Branches::load(kernels, has_identity, [in_channels, out_channels], stride, groups, &vb)?;
        let gate = squeeze_and_excitation(out_channels, out_channels / 16, vb.pp("se")).ok();
        return Ok(Func::new(move |xs| {
            let xs = xs.apply(&branches)?.apply(&gate.as_ref())?;
            if use_act { xs.gelu_erf() } else { Ok(xs) }
        }));"#;
    let apart =
        format!("if {IN_ENGINE} {{ return Ok(Func::new(move |xs| xs.apply(&conv)?.apply_t(&bn, false))); }} $0");
    vec![unfolded("mobileone_block", block), replace("conv_norm", "let conv = conv.absorb_bn(&bn)?;", &apart)]
}

fn mobileone() -> Vec<Edit> {
    let block = r#"
        let scale = (kernel > 1).then(|| ("conv_scale".to_owned(), 1));
        let kernels = (0..k).map(|at| (format!("conv_kxk.{at}"), kernel)).chain(scale);
        let branches = Branches::load(kernels, has_identity, [in_channels, out_channels], stride, groups, &vb)?;
        let gate = squeeze_and_excitation(out_channels, out_channels / 16, vb.pp("attn")).ok();
        return Ok(Func::new(move |xs| xs.apply(&branches)?.apply(&gate.as_ref())?.relu()));"#;
    join([readable(&["Config"]), vec![unfolded("mobileone_block", block)]])
}

fn repvgg() -> Vec<Edit> {
    let block = r#"
        let kernels = [("conv_kxk".to_owned(), 3), ("conv_1x1".to_owned(), 1)];
        let branches = Branches::load(kernels, has_identity, [in_channels, out_channels], stride, groups, &vb)?;
        return Ok(Func::new(move |xs| xs.apply(&branches)?.relu()));"#;
    join([readable(&["Config"]), vec![unfolded("repvgg_layer", block)]])
}

fn resnet(function: &str, sized: &str) -> Vec<Edit> {
    let signature =
        format!("{sized}(nclasses: Option<usize>, width: usize, depths: [usize; 4], vb: VarBuilder) -> Result<Func>");
    let widths =
        [1, 2, 4, 8].map(|times| replace_each(function, &(64 * times).to_string(), &format!("{times} * width")));
    join([
        vec![
            with_sizes(function, &format!("{sized}(nclasses, 64, [c1, c2, c3, c4], vb)"), &signature),
            prepend(function, "let [c1, c2, c3, c4] = depths;"),
            max_pool(function, "3, 2"),
        ],
        widths.into(),
    ])
}

fn vgg() -> Vec<Edit> {
    let head = "fully_connected";
    vec![
        max_pool("conv2d_block", "2, 2"),
        replace("", "xs.unsqueeze(0)?", "if xs.rank() == 4 { xs.clone() } else { $0 }"),
        replace(head, "(1, pre_logit_1.target_out)", "(xs.dim(0)?, pre_logit_1.target_out)"),
        // Upstream loads the last layer in each forward, and an engine gives out no weights then.
        prepend(head, r#"let lin3 = candle_nn::linear(pre_logit_2.target_in, num_classes, vb.pp("head.fc"))?;"#),
        replace(head, r#"let lin3 = candle_nn::linear(4096, num_classes, vb.pp("head.fc"))?;"#, ""),
        replace(head, ".apply(&lin3)?.relu()?", ".apply(&lin3)?"),
    ]
}
