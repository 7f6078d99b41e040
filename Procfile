release: sh deploy/platform-env.sh gpusched migrate
worker: sh deploy/platform-env.sh gpusched worker
beat: sh deploy/platform-env.sh gpusched beat
flower: sh deploy/platform-env.sh gpusched flower
web: sh deploy/platform-env.sh gpusched web
