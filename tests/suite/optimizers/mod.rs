//! Optimizers, parameter groups and loss scaling.

mod command;
mod library;
mod loss_scale;
