//! Compares the gradient that is written as forward operations with Burn's own.

use burn::backend::Autodiff;
use burn::optim::GradientsParams;
use burn::prelude::Backend;
use stis_neural::{Cpu, Mlp, read, tensor};

#[test]
fn the_slope_is_the_gradient_by_the_input_and_can_be_trained() {
    let (device, mut random) = (Default::default(), fastrand::Rng::with_seed(1));
    Cpu::seed(&device, 1);
    let network = Mlp::<Autodiff<Cpu>>::new(&[3, 16, 8, 1], &device);
    let input = tensor((0..15).map(|_| random.f32() - 0.5).collect(), [5, 3], &device).require_grad();
    let by_burn = read(input.grad(&network.forward(input.clone()).sum().backward()).expect("a gradient"));
    let slope = network.slope(input.detach());
    assert!(by_burn.iter().any(|&it| it != 0.0));
    assert!(read(slope.clone()).iter().zip(by_burn).all(|(ours, theirs)| (ours - theirs).abs() < 1e-6));
    assert_eq!(GradientsParams::from_grads(slope.square().sum().backward(), &network).len(), 3, "one for each layer");
}
