"""Convert one model of each family of timm's and torchvision's conv nets, and list those that fail.

It needs torch, torchvision and timm, and downloads nothing.

python -m benchmarks.families
python -m benchmarks.families --step timm:resnest14d
"""

import argparse
import time
import warnings

# The smallest of each module of the two libraries, leaving out those built on attention, on MLPs across the pixels, or
# on RNNs. Where one module holds several designs, each is here.
TIMM = """
    repvgg_a0 gernet_s mobileone_s0 convmixer_1024_20_ks9_p14 convnext_atto convnextv2_atto cspresnet50
    cs3darknet_focus_s densenet121 dla34 dpn48b efficientnet_b0 tf_efficientnetv2_b0 mixnet_s fasternet_t0 fastvit_t8
    focalnet_tiny_srf ghostnet_050 ghostnetv2_100 hardcorenas_a hgnetv2_b0 hrnet_w18_small inception_next_atto
    inception_resnet_v2 inception_v3 inception_v4 mambaout_femto poolformer_s12 convformer_s18 mobilenetv3_small_050
    mobilenetv4_conv_small nasnetalarge nf_resnet26 pnasnet5large rdnet_tiny regnety_002 repghostnet_050 repvit_m0_9
    res2net50_26w_4s resnest14d resnet10t resnetblur18 ecaresnet26t resnetv2_18 resnetv2_50x1_bit rexnet_100
    selecsls42 legacy_seresnet18 skresnet18 starnet_s1 tresnet_m vgg11_bn ese_vovnet19b_dw legacy_xception xception41
"""
TORCHVISION = """
    alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet inception_v3 mnasnet0_5 mobilenet_v2
    mobilenet_v3_small regnet_y_400mf resnet18 shufflenet_v2_x0_5 squeezenet1_1 vgg11_bn
    fcn_resnet50 deeplabv3_mobilenet_v3_large lraspp_mobilenet_v3_large
"""
FAMILIES = [f"timm:{name}" for name in TIMM.split()] + [f"torchvision:{name}" for name in TORCHVISION.split()]
_SIZES = {"torchvision:inception_v3": 299}
_SIZE, _CLASSES = 96, 7


def attempt(reference: str, step: bool) -> None:
    from fusefleet.pytorch.conversion import to_model_file
    from fusefleet.pytorch.libraries import find_source

    module, size = find_source(reference, pretrained=False).build(3, _CLASSES), _SIZES.get(reference, _SIZE)
    if step:
        from tests.pytorch.comparing import compare_first_step

        compare_first_step(module, (3, size, size))
    else:  # which compares the graph's logits with the module's
        to_model_file(module, (3, size, size))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=FAMILIES, help="as `fusefleet convert` takes them")
    parser.add_argument("--step", action="store_true", help="also compare a step of training, and the ONNX export")
    options, failed = parser.parse_args(), []
    warnings.simplefilter("ignore")
    for reference in options.models:
        start = time.perf_counter()
        try:
            attempt(reference, options.step)
            print(f"ok      {reference} ({time.perf_counter() - start:.0f} s)", flush=True)
        except Exception as error:
            failed.append(reference)
            print(f"FAILED  {reference}: {type(error).__name__}: {str(error)[:600]}", flush=True)
    print(f"\n{len(options.models) - len(failed)} of {len(options.models)} work. Failed: {', '.join(failed) or 'none'}")


if __name__ == "__main__":
    main()
