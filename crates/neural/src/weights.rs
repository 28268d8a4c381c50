//! Holds a network's parameters as plain numbers, which can be stored and moved between Burn backends.

use burn::module::{ModuleMapper, ModuleVisitor, Param};
use burn::prelude::*;
use serde::{Deserialize, Serialize};

/// The parameters are in the order of the module's fields.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Weights(Vec<Vec<f32>>);

impl Weights {
    pub fn of<B: Backend>(module: &impl Module<B>) -> Self {
        Self(parameters(module).into_iter().map(crate::read).collect())
    }

    /// Returns `None` unless the weights fit the module and are all finite.
    pub fn load<B: Backend, M: Module<B>>(&self, module: M) -> Option<M> {
        let present = parameters(&module);
        let fits = |(ours, theirs): (&Vec<f32>, &Tensor<B, 1>)| {
            [ours.len()] == theirs.dims() && ours.iter().all(|it| it.is_finite())
        };
        if self.0.len() != present.len() || !self.0.iter().zip(&present).all(fits) {
            return None;
        }
        let loaded = self
            .0
            .iter()
            .zip(&present)
            .map(|(ours, theirs)| crate::tensor(ours.clone(), [ours.len()], &theirs.device()));
        Some(with_parameters(module, loaded))
    }
}

/// Returns each of the module's parameters as a flat tensor.
pub(crate) fn parameters<B: Backend>(module: &impl Module<B>) -> Vec<Tensor<B, 1>> {
    struct Collect<B: Backend>(Vec<Tensor<B, 1>>);
    impl<B: Backend> ModuleVisitor<B> for Collect<B> {
        fn visit_float<const D: usize>(&mut self, parameter: &Param<Tensor<B, D>>) {
            self.0.push(parameter.val().detach().reshape([-1]));
        }
    }
    let mut found = Collect(Vec::new());
    module.visit(&mut found);
    found.0
}

pub(crate) fn with_parameters<B: Backend, M: Module<B>>(module: M, values: impl Iterator<Item = Tensor<B, 1>>) -> M {
    struct Replace<I>(I);
    impl<B: Backend, I: Iterator<Item = Tensor<B, 1>>> ModuleMapper<B> for Replace<I> {
        fn map_float<const D: usize>(&mut self, parameter: Param<Tensor<B, D>>) -> Param<Tensor<B, D>> {
            let new = self.0.next().expect("a value for each parameter");
            parameter.map(|old| new.reshape(old.dims()).detach().set_require_grad(old.is_require_grad()))
        }
    }
    module.map(&mut Replace(values))
}
