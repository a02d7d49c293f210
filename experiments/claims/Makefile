# The runs behind docs/results.md. From the project's folder:
#
#     make -f experiments/claims/Makefile -j2 cifar10 CIFAR10=my_copy
#
# Each step is one command on one thread, and goes on from where it was stopped. -n prints the commands.

OUT ?= outputs/claims
PYTHON ?= .venv/bin/python
SEEDS ?= 0 1 2
export OMP_NUM_THREADS ?= 1

comma := ,
each = $(foreach seed,$(SEEDS),$(foreach step,$(2),$(OUT)/$(1)/$(step)-$(seed).done))
root = $(if $($(1)),data.root="$($(1))")
# The step is done when its command has succeeded. Its output goes to a log beside the runs.
calib = @mkdir -p $(@D); echo calib $(1); $(PYTHON) -m calib_lightning $(1) >>$(basename $@).log 2>&1 && touch $@
# A run remembers its last evaluation's settings, so each step gives all that it relies on.
test = $(call calib,task=evaluate run=$(@D)/$(1)-$* bundles=false report.resamples=0 report.figures=false $(2))

analyse = PYTHONPATH=. $(PYTHON) experiments/claims/$@.py $(OUT)

.PHONY: all cifar10 batchnorm pacs overfit underfit cw mnist binary vit lora search robust
.SECONDARY:
all: cifar10 batchnorm pacs overfit underfit cw mnist binary vit lora search robust

# CIFAR-10. One run holds SGD and Laplace, and another the posteriors of one SGD trajectory.
# That collects for 2,226 steps, so 20 batches of 111 span the collection.

C := $(OUT)/cifar10
SAMPLED := swag,swagbm_10_every_1,swagbm_111_every_1
VARIANTS := swag_diag,swagbm_1_every_1,swagbm_10_every_10
COLLECTORS := method.batch_size=[1,5,10,20,111] method.every=[1,10]
CLEAN := corruption=none attack=none
SHIFTED := corruption=common corruption.limit=1000 attack=none
CORRUPTED := $(SHIFTED) method.calibrators=[temperature]
ODD_SEVERITIES := $(CORRUPTED) corruption.severities=[1,3,5]
ATTACKED := corruption=none method.calibrators=[]
LINF := $(ATTACKED) attack.limit=200 attack=[fgsm,pgd] attack.budgets=[0.5/255,1/255] attack.pgd.steps=20
on_cifar10 = $(call calib,task=train +experiment=fast_cnn_cifar10_$(1) $(call root,CIFAR10) seed=$* out=$(basename $@))

cifar10: $(call each,cifar10,variants laplace_100)
	$(analyse)

$(C)/laplace-%.done:
	$(call on_cifar10,sgd method=laplace method.members=10)
$(C)/laplace_corrupted-%.done: $(C)/laplace-%.done
	$(call test,laplace,$(ODD_SEVERITIES))
$(C)/laplace_linf-%.done: $(C)/laplace_corrupted-%.done
	$(call test,laplace,$(LINF))
$(C)/laplace_100-%.done: $(C)/laplace_linf-%.done
	$(call test,laplace,$(ODD_SEVERITIES) method.predictors=laplace method.members=100)

$(C)/posteriors-%.done:
	$(call on_cifar10,swagbm $(COLLECTORS) method.predictors=[swa$(comma)$(SAMPLED)])
$(C)/posteriors_corrupted-%.done: $(C)/posteriors-%.done
	$(call test,posteriors,$(ODD_SEVERITIES) method.predictors=[swa$(comma)$(SAMPLED)])
$(C)/posteriors_linf-%.done: $(C)/posteriors_corrupted-%.done
	$(call test,posteriors,$(LINF) method.predictors=[swa$(comma)$(SAMPLED)])
$(C)/variants-%.done: $(C)/posteriors_linf-%.done
	$(call test,posteriors,$(CLEAN) method.calibrators=[temperature] method.predictors=[$(VARIANTS)])

# Whether members should refresh BatchNorm on augmented images: one short run with AugMix, judged on validation images.

B := $(OUT)/batchnorm
ONE_VIEW := training.augmix=true training.augmix_consistency=0
VALIDATED := $(CLEAN) method.calibrators=[] method.tune_on=corrupted

batchnorm: $(B)/augmented-0.done
	$(analyse)

$(B)/augmix-%.done:
	$(call on_cifar10,swagbm $(ONE_VIEW) trainer.max_epochs=8 data.limit_train=22500 data.validation=0.111 \
		data.limit_test=10 method.predictors=[sgd$(comma)swa$(comma)swagbm])
$(B)/plain-%.done: $(B)/augmix-%.done
	$(call test,augmix,$(VALIDATED) method.batchnorm_augment=false)
$(B)/augmented-%.done: $(B)/plain-%.done
	$(call test,augmix,$(VALIDATED) method.batchnorm_augment=true)

# The probe on PACS, with each domain held out in turn. PACS= names a folder with the layout <domain>/<class>/.

D := $(OUT)/pacs
DOMAINS := art_painting cartoon photo sketch

pacs: $(DOMAINS:%=$(D)/%.done)
	$(analyse)

$(D)/tables.done:
	$(PYTHON) experiments/claims/pacs_tables.py "$(PACS)" $(D) && touch $@
$(D)/%.done: $(D)/tables.done
	$(call calib,-m +experiment=probe data=csv data.root=$(D)/without_$*.csv +test_sets.held_out=$(D)/only_$*.csv \
		data.flip=true data.resize=crop data.duplicates=keep \
		data.test=0.05 data.holdout=0 method=swagbm$(comma)laplace$(comma)ensemble ++method.members=10 $(CLEAN) \
		bundles=false report.resamples=0 report.figures=false seed=$(subst $() ,$(comma),$(SEEDS)) out=$(basename $@))

# The small CNN on 5,000 of the training images, which it overfits.

O := $(OUT)/overfit
FEW := data.limit_train=6250 data.validation=0.2 data.batch_size=64 optimizer.lr=0.05 trainer.max_epochs=80

overfit: $(call each,overfit,tuned)
	$(analyse)

$(O)/posteriors-%.done:
	$(call calib,+experiment=cnn_cifar10_swagbm $(FEW) method.predictors=[sgd$(comma)swa$(comma)swag$(comma)swagbm] \
		$(CORRUPTED) bundles=false report.resamples=0 $(call root,CIFAR10) seed=$* out=$(basename $@))
$(O)/tuned-%.done: $(O)/posteriors-%.done
	$(call test,posteriors,$(CLEAN) method.calibrators=[] method.predictors=[swag$(comma)swagbm] method.scale=auto)

# The small CNN on all of the training images, which it underfits. C&W attacks it too.

P := $(OUT)/plain

underfit: $(call each,plain,corrupted)
	$(analyse)
cw: $(call each,plain,cw)
	$(analyse)

$(P)/plain-%.done:
	$(call calib,task=train +experiment=cnn_cifar10_swagbm method.predictors=[sgd$(comma)swag$(comma)swagbm] \
		$(call root,CIFAR10) seed=$* out=$(basename $@))
$(P)/corrupted-%.done: $(P)/plain-%.done
	$(call test,plain,$(CORRUPTED) method.predictors=[sgd$(comma)swagbm])
# It waits for the corrupted step only because a run folder takes one command at a time.
$(P)/cw-%.done: $(P)/corrupted-%.done
	$(call test,plain,$(ATTACKED) method.predictors=[sgd$(comma)swag$(comma)swagbm] \
		attack=cw attack.limit=100 attack.cw.steps=50 attack.cw.searches=3)

# MNIST. Binary evidential learning has a head for each class, where the recipe has the paper's ten networks.

M := $(OUT)/mnist
on_mnist = $(call calib,+experiment=mnist_$(1) trainer.max_epochs=1 attack.limit=200 bundles=false report.resamples=0 \
	$(call root,MNIST) seed=$* out=$(basename $@))

mnist: $(call each,mnist,ensemble evidential binary_evidential)
	$(analyse)

$(M)/ensemble-%.done:
	$(call on_mnist,ensemble method.predictors=ensemble)
$(M)/evidential-%.done:
	$(call on_mnist,evidential)
$(M)/binary_evidential-%.done:
	$(call on_mnist,binary_evidential method.separate=false)

# Its ten networks, as in the paper and with the two changes that keep them from collapsing, under rising budgets.

N := $(OUT)/binary
ten_networks = $(call calib,+experiment=mnist_binary_evidential $(1) data.limit_train=6000 data.validation=0.167 \
	data.holdout=0 data.batch_size=64 data.limit_test=2000 trainer.max_epochs=20 attack.budgets=[0.1$(comma)0.2$(comma)0.3] \
	attack.limit=200 attack.pgd.steps=20 bundles=false report.resamples=0 report.figures=false $(call root,MNIST) \
	seed=$* out=$(basename $@))

binary: $(call each,binary,published exponential regularised)
	$(analyse)

$(N)/published-%.done:
	$(call ten_networks,name=published attack=pgd)
$(N)/exponential-%.done:
	$(call ten_networks,name=exponential method.evidence=exp attack=pgd)
$(N)/regularised-%.done:
	$(call ten_networks,name=regularised method.evidence=exp method.correct_evidence_weight=1 \
		attack.confidence.steps=20)

# The pretrained ViT-B/16 on CIFAR-100. A run of vit/posteriors needs 10 GB of memory and 20 GB of disk,
# so make them one at a time.

V := $(OUT)/vit
SMALL := model.image_size=64 data.limit_train=1250 data.validation=0.2 data.holdout=0 data.limit_test=1000 \
	trainer.max_epochs=10
on_cifar100 = $(call calib,$(1) $(SMALL) $(CLEAN) bundles=false report.resamples=0 $(call root,CIFAR100) \
	seed=$* out=$(basename $@))

vit: $(call each,vit,posteriors literal)
	$(analyse)

$(V)/posteriors-%.done:
	$(call on_cifar100,+experiment=vit_cifar100_swagbm method.members=10 method.predictors=[adam$(comma)swa$(comma)swag$(comma)swagbm])
$(V)/literal-%.done:
	$(call on_cifar100,+experiment=vit_cifar100_adam optimizer.lr=0.01 optimizer.head_lr_factor=1 optimizer.decoupled=false)

# LoRA on the pretrained DINOv2-S. Two epochs of collection would give SWAG two snapshots, so it takes one at every
# tenth step.

L := $(OUT)/lora
DINO := model=transformers model.name=facebook/dinov2-small model.finetune=lora model.image_size=112 \
	speed.fused_attention=false optimizer.lr=5e-4 trainer.max_epochs=4
COLLECTED := method.start=0.5 method.members=10 method.batch_size=[1,10] method.every=[1,10] \
	method.predictors=[adam,swa,swagbm_1_every_10,swagbm_10_every_1]

lora: $(call each,lora,posteriors)
	$(analyse)

$(L)/posteriors-%.done:
	$(call calib,+experiment=vit_cifar100_swagbm $(DINO) $(COLLECTED) data.limit_train=4000 data.validation=0.1 \
		data.holdout=0 data.limit_test=1000 $(CLEAN) bundles=false report.resamples=0 report.figures=false \
		$(call root,CIFAR100) seed=$* out=$(basename $@))

# The search for a better recipe: short runs with one seed, judged under the four extra corruptions on training images
# that they did not train on.

S := $(OUT)/search
SHORT := trainer.max_epochs=8 data.root=$(S)/images data.validation=0.111
EXTRA := corruption=[speckle_noise,gaussian_blur,spatter,saturate] corruption.severities=[2,4] corruption.limit=1000 \
	attack=none method.calibrators=[temperature,vector] method.tune_on=corrupted
BOTH := $(ONE_VIEW) training.prime=0.25
recipe.plain := method=sgd
recipe.augmix := $(ONE_VIEW)
recipe.augmix_mixup := $(ONE_VIEW) training.mixup_alpha=0.2
recipe.prime := training.prime=1
recipe.half_prime := training.prime=0.5
recipe.quarter_prime := training.prime=0.25
recipe.augmix_half_prime := $(ONE_VIEW) training.prime=0.5
recipe.augmix_quarter_prime := $(BOTH)
# Other methods, with the best of those augmentations. SWAGBM is not adapted, which takes ten times as long.
recipe.two_halves := $(BOTH) method=ensemble method.members=2 method.predictors=ensemble trainer.max_epochs=4
recipe.posterior := $(BOTH) method=swagbm method.start=0.625 method.collection_lr=0.02 method.members=10 \
	method.batchnorm_augment=true method.predictors=[swa,swagbm] adapt=false

search: $(patsubst recipe.%,$(S)/%.done,$(sort $(filter recipe.%,$(.VARIABLES))))
	$(analyse)

$(S)/images.done:
	$(PYTHON) experiments/claims/search_images.py $(S)/images $(CIFAR10) && touch $@
$(S)/%.done: $(S)/images.done
	$(call calib,+experiment=fast_cnn_cifar10_sgd $(SHORT) $(EXTRA) tta=flip adapt=true $(recipe.$*) bundles=false \
		report.resamples=0 report.figures=false out=$(basename $@))

# The search's winner, for as many epochs as fit in twice the time of plain SWAGBM, which is trained here to time it.

R := $(OUT)/robust

robust: $(call each,robust,recipe_corrupted plain_corrupted)
	$(analyse)

$(R)/plain-%.done:
	$(call on_cifar10,swagbm method.predictors=swagbm)
$(R)/plain_corrupted-%.done: $(R)/plain-%.done
	$(call test,plain,$(ODD_SEVERITIES) method.predictors=swagbm)

$(R)/recipe-%.done:
	$(call calib,task=train +experiment=[fast_cnn_cifar10_sgd$(comma)corruption_robust] trainer.max_epochs=21 \
		$(call root,CIFAR10) seed=$* out=$(basename $@))
$(R)/recipe_corrupted-%.done: $(R)/recipe-%.done
	$(call test,recipe,$(ODD_SEVERITIES))
