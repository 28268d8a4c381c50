//! With `--features cuda` this test tries the GPU. Where there is none, it checks the fallback to the CPU.

use burn::tensor::backend::AutodiffBackend;
use stis_neural::device::{self, DevicePreference, DeviceTrial, Work};

struct Slope;

impl Work for Slope {
    type Output = (Vec<f32>, String);

    fn run<B: AutodiffBackend>(self, device: B::Device, place: String) -> Self::Output {
        let x = stis_neural::tensor::<B, 1>(vec![3.0], [1], &device).require_grad();
        (stis_neural::read(x.grad(&x.clone().square().backward()).expect("a gradient")), place)
    }
}

#[test]
fn work_runs_where_it_can_and_says_why() {
    assert_eq!(device::run(DevicePreference::Cpu, Slope), (vec![6.0], "cpu".into()));
    let (slope, place) = device::run(DevicePreference::Cuda, Slope);
    println!("{place}");
    assert_eq!(slope, [6.0]);
    assert!(place == "cuda" || place.starts_with("cpu, because "));
}

#[test]
fn a_trial_gives_the_same_losses_each_time() {
    let trial = || DeviceTrial::on::<burn::backend::Autodiff<stis_neural::Cpu>>(&Default::default());
    assert!(trial().agrees_with(&trial()));
}
