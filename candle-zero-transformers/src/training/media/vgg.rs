//! VGG in other sizes than the three published ones.

use candle::Result;
use candle_nn::VarBuilder;

use crate::models::vgg::{conv2d_block, fully_connected, PreLogitConfig, Vgg};

impl<'a> Vgg<'a> {
    /// `stages` has the widths of the convolutions before each pooling. An image must be 7 by 7 after the last.
    pub fn with_sizes(vb: VarBuilder<'a>, stages: &[&[usize]], hidden: usize, classes: usize) -> Result<Self> {
        let (mut blocks, mut width, mut number) = (Vec::new(), 3, 0);
        for &widths in stages {
            // Each ReLU and each pooling has a number too.
            let names: Vec<String> = (0..widths.len()).map(|at| format!("features.{}", number + 2 * at)).collect();
            number += 2 * widths.len() + 1;
            let layers =
                widths.iter().zip(&names).map(|(&next, name)| (std::mem::replace(&mut width, next), next, &**name));
            blocks.push(conv2d_block(&layers.collect::<Vec<_>>(), &vb)?);
        }
        let layer = |inputs: usize, side: usize| PreLogitConfig {
            in_dim: (hidden, inputs, side, side),
            target_in: hidden,
            target_out: inputs * side * side,
        };
        blocks.push(fully_connected(classes, layer(width, 7), layer(hidden, 1), vb)?);
        Ok(Self { blocks })
    }
}
