//! The models of images and sound, and those that join them with text.

use super::Edits;
use crate::edit::{replace, Edit};

pub fn all() -> Edits {
    vec![
        ("models/resnet.rs", vec![max_pool("resnet", "3, 2"), max_pool("bottleneck_resnet", "3, 2")]),
        ("models/vgg.rs", vec![max_pool("", "2, 2")]),
        // Its CPU kernel has no backward, which would leave the queries and keys with none of their gradient.
        (
            "models/segment_anything/image_encoder.rs",
            vec![replace("", "attn.device().is_cpu()", "$0 && !attn.track_op()")],
        ),
        ("models/qwen3_vl/config.rs", vec![replace("", "use crate::serde_default_fn;", IMPORT_MACRO)]),
    ]
}

const IMPORT_MACRO: &str = "use crate::models::deepseek2::default_fn as serde_default_fn;";

/// candle's own op has the wrong gradient.
fn max_pool(item: &str, arguments: &str) -> Edit {
    let pool = format!(".apply(&|xs: &candle::Tensor| candle_nn::ops::max_pool2d(xs, {arguments}))");
    replace(item, &format!(".max_pool2d_with_stride({arguments})"), &pool)
}
