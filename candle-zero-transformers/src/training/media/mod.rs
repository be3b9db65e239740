//! What the edits to the models of images and sound call, and the methods that those models lack for training.

mod accessors;
mod branches;
mod csm;
mod resize;
mod vgg;
mod weights;

pub(crate) use self::branches::Branches;
pub(crate) use self::resize::{bicubic_positions, Resize};
pub(crate) use self::weights::{constant, Derived};
